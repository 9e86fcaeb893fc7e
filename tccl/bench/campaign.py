"""Split what `tccl bench` is asked for into launches, and run them."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tccl.bench.arms import ARMS_WITH_OWN_HEAP, arm_variables
from tccl.bench.collectives import COLLECTIVES
from tccl.bench.contest import hold_contest
from tccl.bench.machine import Machine
from tccl.bench.results import Absence, Result, size_text
from tccl.bench.sweep import Sweep, heap_bytes, run_sweeps
from tccl.bench.tuning_log import logging_variables
from tccl.bench.workload import Shape, shape_of_size
from tccl.launch import ranks_per_gpu

_USABLE_MEMORY = {"cuda": 0.8, "cpu": 0.4}
_CONTEXT_BYTES = 1 << 30  # what a rank takes of a GPU besides its heaps


@dataclass(frozen=True)
class Campaign:
    """Every combination of these is measured."""

    device: str
    arms: tuple[str, ...]
    collectives: tuple[str, ...]
    sizes: tuple[int, ...]
    dtypes: tuple[str, ...]
    in_place: tuple[bool, ...]
    modes: tuple[str, ...]
    ranks: tuple[int, ...]
    max_ctas: tuple[int | None, ...]
    rounds: int
    nccl_library: str

    def shapes(self, ranks: int) -> list[Shape]:
        combinations = itertools.product(self.collectives, self.dtypes, self.in_place, self.sizes)
        shapes = (
            shape_of_size(name, size, ranks, dtype, in_place and COLLECTIVES[name].has_in_place)
            for name, dtype, in_place, size in combinations
        )
        return [shape for shape in dict.fromkeys(shapes) if shape.count]


@dataclass(frozen=True)
class Launch:
    """One that is not `reported` only finds the CTAs and algorithms for eager results."""

    ranks: int
    sweep: Sweep
    reported: bool


def plan_launches(campaign: Campaign, machine: Machine) -> Iterator[Launch | Absence]:
    """Large sizes get launches of their own, so that no heap is larger than its shapes need."""
    for ranks in campaign.ranks:
        by_heap: dict[int, list[Shape]] = {}
        for shape in campaign.shapes(ranks):
            by_heap.setdefault(heap_bytes(shape, ranks, campaign.device), []).append(shape)
        for heap, shapes in sorted(by_heap.items()):
            needed = _needed_bytes(campaign, ranks, heap)
            usable = _usable_bytes(machine, ranks, campaign.device)
            if needed <= usable:
                yield from _launches(campaign, ranks, tuple(shapes))
                continue
            size = size_text(min(shape.bytes(ranks) for shape in shapes))
            reason = f"it needs {size_text(needed)} of memory, and {size_text(usable)} can be used"
            yield Absence("every arm", f"{size} at {ranks} ranks", reason)


def _usable_bytes(machine: Machine, ranks: int, device: str) -> int:
    return int(_USABLE_MEMORY[device] * machine.room_bytes(ranks, device))


def free_bytes_of_a_rank(machine: Machine, ranks: int, device: str) -> int:
    usable = _usable_bytes(machine, ranks, device)
    return usable // ranks if device == "cpu" else usable // ranks_per_gpu(ranks) - _CONTEXT_BYTES


def _needed_bytes(campaign: Campaign, ranks: int, heap: int) -> int:
    if campaign.device == "cpu":
        return 2 * ranks * heap  # gloo's own temporaries are as large as the message.
    heaps = 1 + sum(arm in ARMS_WITH_OWN_HEAP for arm in campaign.arms)
    return ranks_per_gpu(ranks) * (heaps * heap + _CONTEXT_BYTES)


def _launches(campaign: Campaign, ranks: int, shapes: tuple[Shape, ...]) -> Iterator[Launch]:
    for max_ctas in campaign.max_ctas:
        graph = Sweep(
            campaign.arms, shapes, "graph", max_ctas, campaign.rounds, True, campaign.nccl_library
        )
        if "graph" in campaign.modes:
            yield Launch(ranks, graph, reported=True)
        elif campaign.device == "cuda":
            yield Launch(ranks, replace(graph, rounds=1, tails=False), reported=False)
        if "eager" in campaign.modes:
            yield Launch(ranks, replace(graph, mode="eager"), reported=True)


class Runner:
    """Passes on each Result, Absence and Finished.

    Only a graph shows a call's CTAs, and NCCL's log would slow eager calls, so an eager result
    takes both from the same call in a graph.
    """

    def __init__(self, device: str, receive: Callable[[object], None]) -> None:
        self._device, self._receive = device, receive
        self._captured: dict[object, Result] = {}

    def run(self, launch: Launch) -> None:
        variables = dict(arm_variables(launch.sweep.max_ctas, launch.ranks, self._device))
        with tempfile.TemporaryDirectory(prefix="tccl-bench-") as folder:
            if launch.sweep.mode == "graph":
                variables |= logging_variables(Path(folder))
            hold_contest(
                run_sweeps,
                [launch.sweep],
                ranks=launch.ranks,
                device=self._device,
                receive=lambda message: self._pass_on(message, launch.reported),
                environment=variables,
            )

    def _pass_on(self, message: object, reported: bool) -> None:
        if isinstance(message, Result):
            if message.mode == "graph":
                self._captured[replace(message, mode="eager").key] = message
            elif twin := self._captured.get(message.key):
                message = replace(message, ctas=twin.ctas, path=message.path or twin.path)
            if not reported:
                return
        self._receive(message)
