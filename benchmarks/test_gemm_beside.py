"""What AllReduces cost the GEMMs that run beside them."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from tccl.tools.harness.backends import new_group
from tccl.tools.harness.counters import warm_up
from tccl.tools.harness.timing import Stopwatch, interleave, synchronize, time_us

NCCL_CTAS = (8, 16, 32)
TCCL_CTAS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32)
SIZES = {  # the GEMMs' edge and number; the AllReduces' bytes and number
    "cuda": (8192, 24, 256 << 20, 8),
    "cpu": (64, 2, 1 << 16, 2),
}


@dataclass(frozen=True)
class Cost:
    backend: str
    ctas: int
    alone_us: float  # of an AllReduce
    lost_us: float  # by the GEMMs, for each AllReduce


class Case:
    """Rank 0 multiplies, while all ranks reduce on a stream of high priority."""

    def __init__(self, comparison):
        self._comparison, self._device = comparison, comparison.rank.device
        edge, self._gemms, size, self.reductions = SIZES[self._device.type]
        random = partial(torch.randn, dtype=torch.bfloat16, device=self._device)
        self._matrices, self._tensor = random(3, edge, edge), random(size // 2)
        self._stream = torch.cuda.Stream(priority=-1) if self._device.type == "cuda" else None

    def all_reduce(self, backend, ctas):
        """A call on a new group, and its time alone. Averages, unlike sums, do not overflow."""
        group = new_group(backend, ctas, self._comparison.timeout_s)
        op = dist.ReduceOp.AVG if self._stream else dist.ReduceOp.SUM
        call = partial(dist.all_reduce, self._tensor, op, group)
        warm_up(call, [group] if backend == "tccl" else [], self._device)
        return call, time_us(call, self._device, 4)

    def gemms_us(self, beside):
        stopwatch = Stopwatch(2, self._device)
        left, right, product = self._matrices
        synchronize(self._device)
        dist.barrier()
        stopwatch.mark(0)
        for index in range(self._gemms):
            if self._comparison.rank.index == 0:
                torch.mm(left, right.T, out=product)
            if index < self.reductions:
                with torch.cuda.stream(self._stream):
                    beside()
        stopwatch.mark(1)
        return stopwatch.slowest_laps_us()[0]


def measure(comparison, baseline, budgets, rounds):
    case, candidates = Case(comparison), iter(TCCL_CTAS)
    ours = None
    for budget in budgets:
        theirs = (baseline, budget, *case.all_reduce(baseline, budget))
        while not ours or (ours[-1] > theirs[-1] and ours[1] < budget):
            ctas = next(candidates)
            ours = ("tccl", ctas, *case.all_reduce("tccl", ctas))
        calls = {"tccl": ours[2], baseline: theirs[2], "nothing": lambda: None}
        samplers = {name: partial(case.gemms_us, call) for name, call in calls.items()}
        times = {name: statistics.median(us) for name, us in interleave(samplers, rounds).items()}
        for backend, ctas, _, alone_us in (theirs, ours):
            lost_us = (times[backend] - times["nothing"]) / case.reductions
            comparison.report(Cost(backend, ctas, alone_us, lost_us))


def test_gemm_beside(bench):
    """tccl gets the fewest CTAs on which it is as fast as NCCL."""
    budgets, rounds = (NCCL_CTAS, 9) if bench.on_gpu else (NCCL_CTAS[:1], 1)
    costs = bench.run(measure, bench.baseline, budgets, rounds, ranks=2, deadline_s=45)
    bench.show(
        "What an AllReduce costs GEMMs beside it (bf16, microseconds)",
        ["backend", "CTAs", "AllReduce alone", "GEMM time lost"],
        [[c.backend, c.ctas, f"{c.alone_us:.0f}", f"{c.lost_us:.0f}"] for c in costs],
    )
    assert len(costs) == 2 * len(budgets)
    for theirs, ours in zip(costs[::2], costs[1::2], strict=True):
        assert not bench.on_gpu or ours.lost_us < theirs.lost_us, (ours, theirs)
