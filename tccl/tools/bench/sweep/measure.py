"""Measure backends over a list of shapes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.harness import nccl, timing
from tccl.tools.harness.backends import Backend, connect_backends
from tccl.tools.harness.collectives import Call, RankView
from tccl.tools.harness.comparison import Comparison, Trial
from tccl.tools.harness.counters import CounterDelta, warm_up
from tccl.tools.harness.nccl_log import NcclLog
from tccl.tools.harness.timing import Stopwatch, capture, over_ranks, run_all, time_us
from tccl.tools.harness.workload import ALIGNMENT_BYTES, Shape, Workload
from tccl.tools.launch import ranks_per_gpu

# A batch of calls rotates through this much memory, so that no cache holds their buffers.
ROTATION_BYTES = {"cuda": 512 << 20, "cpu": 32 << 20}
_MOST_CALLS = {"cuda": 200, "cpu": 10}
_REPEATS = 2


@dataclass(frozen=True)
class Sweep:
    """`mode` is "eager" or "graph". With `tails`, calls are also timed one by one. If `skewed`,
    each rank's buffers are misaligned differently."""

    backends: tuple[str, ...]
    shapes: tuple[Shape, ...]
    mode: str
    max_ctas: int | None = None
    rounds: int = 5
    tails: bool = False
    nccl_library: str = nccl.LOADED_LIBRARY
    skewed: bool = False


def heap_bytes(shape: Shape, ranks: int, device: str) -> int:
    return max(ROTATION_BYTES[device], 1 << (shape.slot_bytes(ranks) - 1).bit_length())


class SweepTrial(Trial):
    """A batch of calls on different buffers."""

    def __init__(
        self, name: str, backend: Backend, shape: Shape, sweep: Sweep, view: RankView
    ) -> None:
        self._name, self._backend, self._sweep = name, backend, sweep
        self._device = backend.heap.device
        fitting = ROTATION_BYTES[self._device.type] // shape.slot_bytes(view.ranks)
        slots = min(max(fitting, 1), _MOST_CALLS[self._device.type])
        heap = backend.heap[shape.skew_bytes(view.rank) :] if sweep.skewed else backend.heap
        self._workload = Workload(shape, view, heap, slots)
        self._ctas: int | None = None

    def prepare(self) -> None:
        """Lazy set-up happens here, outside any capture."""
        work = self._workload
        self._calls = [self._backend.bind(work.shape, work.view, *pair) for pair in work.buffers()]
        log = NcclLog()
        self._calls[0]()
        timing.synchronize(self._device)
        self._logged_path = log.last_path()

    def warm_up(self) -> None:
        self._workload.refill()
        self._batch = self._as_batch(self._calls)
        warm_up(self._batch, self._backend.tccl_groups, self._device)
        self._delta = CounterDelta(self._backend.tccl_groups, self._device)

    def _as_batch(self, calls: Sequence[Call]) -> Call:
        if self._sweep.mode == "eager":
            return partial(run_all, calls)
        graph = capture(calls)
        if self._workload.shape.in_place or not self._backend.copies_first(self._workload.shape):
            self._ctas = timing.widest_grid(graph) or None
        return graph.replay

    def sample_us(self) -> float:
        self._workload.refill()  # Sums in place would otherwise grow into infinities.
        return time_us(self._batch, self._device, _REPEATS) / len(self._calls)

    def _tails_us(self) -> Sequence[float | None]:
        if not self._sweep.tails:
            return None, None
        stopwatch = Stopwatch(len(self._calls) + 1, self._device, self._sweep.mode == "graph")
        marked, laps = self._as_batch(stopwatch.around(self._calls)), []
        for _ in range(self._sweep.rounds):
            dist.barrier()
            run_all([marked, marked])  # The first lines the ranks up; the second's marks stay.
            laps += stopwatch.slowest_laps_us()
        return [float(value) for value in np.percentile(laps, (50, 99))]

    def result(self, samples_us: list[float]) -> SweepResult:
        p50_us, p99_us = self._tails_us()
        work = self._workload
        work.refill()
        self._batch()
        wrong = over_ranks([work.count_wrong().item()], "sum")[0]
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
            wrong=int(wrong),
            p50_us=p50_us,
            p99_us=p99_us,
            ctas=self._ctas,
            path="+".join(self._delta.gained()) or self._logged_path or self._backend.path,
            ranks_per_gpu=ranks_per_gpu(work.view.ranks, self._device.type),
        )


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
        shapes = [shape for shape in sweep.shapes if (index, shape) not in comparison.finished]
        names = sweep.backends if shapes else ()
        backends = connect_backends(comparison, names, sweep.max_ctas, heap, sweep.nccl_library)
        for shape in shapes:
            trials = {name: SweepTrial(name, b, shape, sweep, view) for name, b in backends.items()}
            comparison.measure((index, shape), f"some of {shape.collective}", trials, sweep.rounds)
            del trials  # and their graphs
