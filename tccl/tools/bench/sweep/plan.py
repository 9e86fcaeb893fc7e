"""Split what `tccl bench` is asked for into jobs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tccl.tools.bench.sweep.measure import Sweep, heap_bytes, run_sweeps, sweep_variables
from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.harness.backends import OWN_HEAPS
from tccl.tools.harness.collectives import COLLECTIVES
from tccl.tools.harness.comparison import Job
from tccl.tools.harness.machine import CONTEXT_BYTES, Machine
from tccl.tools.harness.nccl_log import logging_variables
from tccl.tools.harness.results import ALL_BACKENDS, Absence, group_by, size_text
from tccl.tools.harness.workload import Shape, shape_of_size
from tccl.tools.launch import ranks_per_gpu


@dataclass(frozen=True)
class Plan:
    """Every combination of these is measured."""

    device: str
    backends: tuple[str, ...]
    collectives: tuple[str, ...]
    sizes: tuple[int, ...]
    dtypes: tuple[str, ...]
    in_place: tuple[bool, ...]
    modes: tuple[str, ...]
    ranks: tuple[int, ...]
    max_ctas: tuple[int | None, ...]
    rounds: int
    nccl_library: str
    after: tuple[str, ...] = ("fill",)
    norm_width: int | None = None
    _captured: dict[object, SweepResult] = field(default_factory=dict, init=False)

    def shapes(self, ranks: int) -> list[Shape]:
        combinations = itertools.product(self.collectives, self.dtypes, self.in_place, self.sizes)
        shapes = (
            shape_of_size(
                name,
                size,
                ranks,
                dtype,
                in_place and COLLECTIVES[name].has_in_place,
                self.norm_width,
            )
            for name, dtype, in_place, size in combinations
        )
        return [shape for shape in dict.fromkeys(shapes) if shape.count]

    def jobs(self, machine: Machine, log_folder: Path) -> Iterator[Job | Absence]:
        """Large sizes get jobs of their own, so that no heap is larger than its shapes need."""
        for ranks in self.ranks:
            heap_of = partial(heap_bytes, ranks=ranks, device=self.device)
            usable = machine.usable_bytes(ranks, self.device)
            for heap, shapes in sorted(group_by(self.shapes(ranks), heap_of).items()):
                if (needed := self._needed_bytes(ranks, heap)) <= usable:
                    yield from self._jobs_for(ranks, tuple(shapes), log_folder)
                    continue
                size = size_text(min(shape.bytes(ranks) for shape in shapes))
                why = f"it needs {size_text(needed)} of memory, and {size_text(usable)} can be used"
                yield Absence(ALL_BACKENDS, f"{size} at {ranks} ranks", why)

    def _needed_bytes(self, ranks: int, heap: int) -> int:
        if self.device == "cpu":
            return 2 * ranks * heap  # gloo's own temporaries are as large as the message.
        heaps = 1 + sum(OWN_HEAPS.get(backend, 0) for backend in self.backends)
        return ranks_per_gpu(ranks) * (heaps * heap + CONTEXT_BYTES)

    def _jobs_for(self, ranks: int, shapes: tuple[Shape, ...], log_folder: Path) -> Iterator[Job]:
        """Only a graph shows a call's CTAs, and NCCL's log would slow eager calls. So an eager
        result takes both from the same call in a graph, which runs even if it is not asked for."""
        modes = ["graph"] * (self.device == "cuda") + ["eager"] * ("eager" in self.modes)
        for ctas, mode in itertools.product(self.max_ctas, modes):
            asked = mode in self.modes
            rounds = self.rounds if asked else 1
            sweep = Sweep(self.backends, shapes, mode, ctas, rounds, asked, self.nccl_library)
            sweep = replace(sweep, after=self.after)
            variables = sweep_variables(ranks, self.device)
            variables |= logging_variables(log_folder) if mode == "graph" else {}
            job = Job(run_sweeps, ([sweep],), ranks, self.device, len(shapes) * len(self.after))
            yield replace(job, environment=variables, amend=self._amend)

    def _amend(self, results: Sequence[SweepResult]) -> list[SweepResult]:
        amended = []
        for result in results:
            if result.mode == "graph":
                self._captured[replace(result, mode="eager").key] = result
            elif twin := self._captured.get(result.key):
                result = replace(result, ctas=twin.ctas, path=result.path or twin.path)
            amended.append(result)
        return [result for result in amended if result.mode in self.modes]
