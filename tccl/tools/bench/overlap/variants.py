"""The ways to run one product, and its two steps alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from tccl.overlap import pipelines, search
from tccl.overlap.tiling import Schedule
from tccl.tools.bench.overlap.operands import Operands
from tccl.tools.bench.overlap.results import OVERLAP
from tccl.tools.bench.overlap.windowed import Windowed
from tccl.tools.harness.collectives import RankView, torch_call
from tccl.tools.harness.counters import warm_up
from tccl.tools.harness.timing import time_us

_BASELINE_WINDOWS = (2, 4, 8, 16)
T = TypeVar("T")


@dataclass(frozen=True)
class Variant:
    """`count_wrong` runs it again, once the operands are exact."""

    run: Callable[[], object]
    count_wrong: Callable[[], Tensor] | None = None
    how: str = ""


class Variants:
    """`groups` are by backend. `budget` None is each one's default."""

    def __init__(
        self, operands: Operands, groups: dict[str, dist.ProcessGroup], budget: int | None
    ) -> None:
        self._operands, self._groups, self._budget = operands, groups, budget
        self._product, self._device = operands.product, operands.a.device
        self._tccl, collective = groups["tccl"], operands.product.collective
        self._schedule = pipelines.schedule_for(self._product, operands.a, self._tccl)
        self._machine = None
        if pipelines.suits_gemm(self._product, operands.a):
            self._machine = pipelines.machines_of(self._tccl, self._device)[collective]

    def makers(self, try_all: bool) -> Iterator[tuple[str, Callable[[], Variant]]]:
        """By name. All ranks call each maker together."""
        yield "mm", partial(Variant, lambda: self._operands.all_a @ self._operands.b)
        if self._machine:
            yield "gemm", partial(self._gemm, self._machine.sms)
        if self._machine and self._schedule:
            yield "gemm-held", partial(self._gemm, self._machine.sms - self._schedule.ctas)
        yield "collective", self._collective
        for backend, group in self._groups.items():
            yield f"then-{backend}", partial(self._scheduled, group, None)
            if backend != "tccl" and self._can_cut_into_windows():
                yield f"overlap-{backend}", partial(self._windowed, group)
        yield OVERLAP, partial(self._scheduled, self._tccl, self._schedule)
        if self._machine and try_all:
            yield "overlap-best", partial(self._best, self._machine)

    def _can_cut_into_windows(self) -> bool:
        """A reduction's GEMM must know how many SMs to leave."""
        return self._operands.gathers or bool(self._machine and self._budget)

    def _gemm(self, sms: int) -> Variant:
        from tccl.overlap import gemm

        product, a, b = self._product, self._operands.all_a, self._operands.b

        def run() -> Tensor:
            c = a.new_empty(product.rows, product.columns)
            gemm.multiply(product, a, b, c, sms, product.bands)
            return c

        return Variant(run, lambda: (run() != a @ b).sum(), f"{sms} SMs")

    def _collective(self) -> Variant:
        product, view = self._product, RankView(self._tccl.rank(), self._product.ranks)
        whole = self._operands.new(product.rows * product.moved_row_count).zero_()
        own = whole if product.collective == "all_reduce" else whole.chunk(view.ranks)[view.rank]
        buffers = (own, whole) if self._operands.gathers else (whole, own)
        return Variant(torch_call(product.collective, view, *buffers, self._tccl))

    def _scheduled(self, group: dist.ProcessGroup, schedule: Schedule | None) -> Variant:
        operands, how = self._operands, "in turn"
        if schedule:
            how = f"{self._product.windows(schedule.bands)} windows, {schedule.ctas} CTAs"
        run = partial(pipelines.run, self._product, schedule, group, operands.a, operands.b)
        return Variant(run, lambda: (run() != operands.expected).sum(), how)

    def _best(self, machine: search.Machine) -> Variant:
        schedules = [None, *(each for each, _ in search.candidates(self._product, machine))]
        scheduled = partial(self._scheduled, self._tccl)
        return scheduled(self._fastest(schedules, lambda each: scheduled(each).run))

    def _windowed(self, group: dist.ProcessGroup) -> Variant:
        sms = self._machine.sms - (self._budget or 0) if self._machine else 0
        make = partial(Windowed, self._operands, group, self._tccl, sms)
        windows = self._fastest(_BASELINE_WINDOWS, make)

        def count_wrong() -> Tensor:
            anew = make(windows)  # It copies `a`.
            return (anew.in_order(anew()) != self._operands.expected).sum()

        return Variant(run := make(windows), count_wrong, run.how)

    def _fastest(self, choices: Sequence[T], make: Callable[[T], Callable[[], object]]) -> T:
        def trial_us(choice: T) -> float:
            warm_up(run := make(choice), [self._tccl], self._device)
            return time_us(run, self._device, 2)

        return min(choices, key=trial_us)
