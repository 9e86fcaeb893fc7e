"""Measure backends over a list of shapes."""

import contextlib
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from tccl.tools.bench.sweep.between import invert, steps_before, woven
from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.harness import nccl, timing
from tccl.tools.harness.backends import Backend, backend_variables, connect_backends
from tccl.tools.harness.collectives import Call, RankView
from tccl.tools.harness.comparison import Comparison, Trial
from tccl.tools.harness.counters import CounterDelta, warm_up
from tccl.tools.harness.nccl_log import NcclLog
from tccl.tools.harness.timing import Stopwatch, capture, over_ranks, run_all, time_us
from tccl.tools.harness.workload import ALIGNMENT_BYTES, Shape, Workload
from tccl.tools.launch import has_own_sms, own_sms_variables, ranks_per_gpu

# A batch of calls rotates through this much memory, so that no cache holds their buffers.
ROTATION_BYTES = {"cuda": 512 << 20, "cpu": 32 << 20}
_MOST_CALLS = {"cuda": 40, "cpu": 10}
_REPEATS = {"cuda": 5, "cpu": 2}
# Back to back nothing is subtracted, so a longer batch has to hide the cost of its launch.
_MOST_CALLS_BACK_TO_BACK, _REPEATS_BACK_TO_BACK = {"cuda": 200, "cpu": 10}, 2
_LEAST_US = 0.01  # Noise can make a difference of times negative.


@dataclass(frozen=True)
class Sweep:
    """`mode` is "eager" or "graph". With `tails`, calls are also timed one by one. If `skewed`,
    each rank's buffers are misaligned differently. `after` has keys of AFTER."""

    backends: tuple[str, ...]
    shapes: tuple[Shape, ...]
    mode: str
    max_ctas: int | None = None
    rounds: int = 5
    tails: bool = False
    nccl_library: str = nccl.LOADED_LIBRARY
    skewed: bool = False
    after: tuple[str, ...] = ("fill",)


def sweep_variables(ranks: int, device: str) -> dict[str, str]:
    """What the ranks of a sweep need in their environment."""
    return {**backend_variables(ranks, device), **own_sms_variables(ranks, device)}


def heap_bytes(shape: Shape, ranks: int, device: str) -> int:
    return max(ROTATION_BYTES[device], 1 << (shape.slot_bytes(ranks) - 1).bit_length())


class SweepTrial(Trial):
    """A batch of calls on different buffers, less the same batch without the calls."""

    def __init__(
        self, name: str, backend: Backend, shape: Shape, sweep: Sweep, view: RankView, after: str
    ) -> None:
        self._name, self._backend, self._sweep, self._after = name, backend, sweep, after
        self._device = backend.heap.device
        most, self._repeats = _MOST_CALLS[self._device.type], _REPEATS[self._device.type]
        if after == "call":
            most, self._repeats = _MOST_CALLS_BACK_TO_BACK[self._device.type], _REPEATS_BACK_TO_BACK
        fitting = ROTATION_BYTES[self._device.type] // shape.slot_bytes(view.ranks)
        heap = backend.heap[shape.skew_bytes(view.rank) :] if sweep.skewed else backend.heap
        self._workload = Workload(shape, view, heap, min(max(fitting, 1), most))
        self._buffers = list(self._workload.buffers())
        self._bare: Call | None = None  # the batch without its calls
        self._ctas: int | None = None

    def prepare(self) -> None:
        """Lazy set-up happens here, outside any capture."""
        work = self._workload
        if work.shape.norm_width and not self._backend.has_norm:
            raise RuntimeError("it has no add and norm")
        self._calls = [self._backend.bind(work.shape, work.view, *pair) for pair in self._buffers]
        self._before = [steps_before(self._after, source) for source, _ in self._buffers]
        log = NcclLog()
        run_all([*self._before[0], self._calls[0]])
        timing.synchronize(self._device)
        self._logged_path = log.last_path()

    def warm_up(self) -> None:
        self._workload.refill()
        self._batch, graph = self._as_batch(woven(self._before, self._calls))
        bare_graph = None
        if others := list(itertools.chain(*self._before)):
            self._bare, bare_graph = self._as_batch(others, with_calls=False)
        if graph and not self._backend.copies_first(self._workload.shape):
            self._ctas = timing.widest_grid(graph, without=bare_graph) or None
        warm_up(self._batch, self._backend.tccl_groups, self._device)
        self._delta = CounterDelta(self._backend.tccl_groups, self._device)

    def _as_batch(
        self, steps: Sequence[Call], with_calls: bool = True
    ) -> tuple[Call, torch.cuda.CUDAGraph | None]:
        if self._sweep.mode == "eager":
            return partial(run_all, steps), None
        with self._backend.capturing() if with_calls else contextlib.nullcontext():
            graph = capture(steps)
        return graph.replay, graph

    def sample_us(self) -> float:
        if self._bare:
            others_us = time_us(self._bare, self._device, self._repeats)
        else:
            others_us = 0
            self._workload.refill()  # Sums in place would otherwise grow into infinities.
        added_us = time_us(self._batch, self._device, self._repeats) - others_us
        return max(added_us / len(self._calls), _LEAST_US)

    def _tails_us(self) -> Sequence[float | None]:
        if not self._sweep.tails:
            return None, None
        steps, stride = woven(self._before, self._calls), len(self._before[0]) + 1
        stopwatch = Stopwatch(len(steps) + 1, self._device, self._sweep.mode == "graph")
        marked, laps = self._as_batch(stopwatch.around(steps))[0], []
        for _ in range(self._sweep.rounds):
            dist.barrier()
            run_all([marked, marked])  # The first lines the ranks up; the second's marks stay.
            laps += stopwatch.slowest_laps_us()[stride - 1 :: stride]
        return [float(value) for value in np.percentile(laps, (50, 99))]

    def _count_wrong(self) -> int:
        """A fill would hide misplaced elements, so here another kernel writes each input."""
        work, bind = self._workload, self._backend.bind_for_check
        calls = [bind(work.shape, work.view, *pair) for pair in self._buffers]
        inversions = [[partial(invert, x)] if self._bare else [] for x, _ in self._buffers]
        run_all([*inversions[0], calls[0]])  # Its kernels load here, outside the capture.
        batch, _ = self._as_batch(woven(inversions, calls))
        warm_up(batch, self._backend.tccl_groups, self._device)
        work.refill()
        run_all(list(itertools.chain(*inversions)))  # The batch undoes this.
        batch()
        return int(over_ranks([work.count_wrong().item()], "sum")[0])

    def result(self, samples_us: list[float]) -> SweepResult:
        work, path = self._workload, "+".join(self._delta.gained()) or self._logged_path
        p50_us, p99_us = self._tails_us()
        return SweepResult(
            backend=self._name,
            collective=work.shape.collective,
            ranks=work.view.ranks,
            max_ctas=self._sweep.max_ctas,
            mode=self._sweep.mode,
            in_place=work.shape.in_place,
            dtype=work.shape.dtype,
            bytes=work.shape.bytes(work.view.ranks),
            time_us=statistics.median(samples_us),
            wrong=self._count_wrong(),
            p50_us=p50_us,
            p99_us=p99_us,
            ctas=self._ctas,
            path=path or self._backend.path(work.shape),
            ranks_per_gpu=ranks_per_gpu(work.view.ranks, self._device.type),
            after=self._after,
            own_sms=has_own_sms(work.view.ranks, self._device.type),
            norm_width=work.shape.norm_width,
        )


class _FastestTrial(Trial):
    """The trials of a backend's variants. The fastest gives the figures, and all must be right."""

    def __init__(self, trials: Sequence[SweepTrial]) -> None:
        self._samples: dict[SweepTrial, list[float]] = {trial: [] for trial in trials}

    def prepare(self) -> None:
        run_all([trial.prepare for trial in self._samples])

    def warm_up(self) -> None:
        run_all([trial.warm_up for trial in self._samples])

    def sample_us(self) -> float:
        for trial, samples in self._samples.items():
            samples.append(trial.sample_us())
        return min(samples[-1] for samples in self._samples.values())

    def result(self, samples_us: list[float]) -> SweepResult:
        """By each variant's own median: the least of each round would favour noise."""
        results = [trial.result(samples) for trial, samples in self._samples.items()]
        fastest = min(results, key=lambda result: result.time_us)
        return replace(fastest, wrong=sum(result.wrong or 0 for result in results))


def run_sweeps(comparison: Comparison, sweeps: Sequence[Sweep]) -> None:
    rank = comparison.rank
    view = RankView(rank.index, rank.count)
    size = max(
        heap_bytes(s, rank.count, rank.device.type) for sweep in sweeps for s in sweep.shapes
    )
    size += ALIGNMENT_BYTES * any(sweep.skewed for sweep in sweeps)
    heap = torch.empty(size, dtype=torch.uint8, device=rank.device)
    # Each sweep connects anew, since a library's eager calls cost more once it has been captured.
    for index, sweep in enumerate(sweeps):
        cases = itertools.product([index], sweep.after, sweep.shapes)
        left = [case for case in cases if case not in comparison.finished]
        names = sweep.backends if left else ()
        backends = connect_backends(comparison, names, sweep.max_ctas, heap, sweep.nccl_library)
        for _, after, shape in left:
            trials = {
                name: _FastestTrial(
                    [
                        SweepTrial(name, each, shape, sweep, view, after)
                        for each in backend.variants()
                    ]
                )
                for name, backend in backends.items()
            }
            what = f"some of {shape.collective}"
            comparison.measure((index, after, shape), what, trials, sweep.rounds)
            del trials  # and their graphs
        for backend in backends.values():
            for group in backend.tccl_groups:  # They would count towards the next sweep's gate.
                dist.destroy_process_group(group)
