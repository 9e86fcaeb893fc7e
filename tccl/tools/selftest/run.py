"""One rank's part in the self-test."""

import itertools
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

import tccl
from tccl.tools.harness.backends import cta_limit, new_group
from tccl.tools.harness.counters import CounterDelta
from tccl.tools.harness.timing import first_complaint, join, over_ranks
from tccl.tools.harness.workload import Shape
from tccl.tools.launch import Rank
from tccl.tools.selftest.case import Case, Gemms, Part
from tccl.tools.selftest.checks import OPTIONS, Check, checks
from tccl.tools.selftest.resources import held_resources, leaks

TIMEOUT_S = 30
_SHARING_S = 3  # how long memory may take to be shared, before calls must go direct
_MOST_CTAS = 16
_MIXED_RUNS = {"cuda": 8, "cpu": 1}  # in each round of the soak
_SLOW_ROUND = 8  # One round in so many also mixes eager calls, and allocates and frees.


@dataclass(frozen=True)
class Outcome:
    """`calls` counts each call once, not once a rank. `problem` is empty if all was well."""

    path: str
    collective: str
    calls: int
    problem: str


@dataclass(frozen=True)
class Soaking:
    seconds: float
    calls: int


@dataclass(frozen=True)
class Growth:
    """The most that any rank gained during the soak."""

    resources: dict[str, float]


def count_checks(ranks: int, device: str) -> int:
    return len(checks(ranks, device)) + 1


def run_selftest(rank: Rank, soak_s: float) -> None:
    """Rank 0 sends an Outcome for each check, and one for the soak."""
    join(rank, 2 * TIMEOUT_S)
    test = _Selftest(rank)
    passed = [test.run_check(check) for check in test.checks]
    if all([*passed, test.check_barrier()]) and soak_s:
        test.soak(soak_s)
    test.close()


class _Selftest:
    def __init__(self, rank: Rank) -> None:
        self._rank, device = rank, rank.device
        self._modes = ("eager", "graph") if device.type == "cuda" else ("eager",)
        self.checks = checks(rank.count, device.type)
        limit = cta_limit(rank.count, device.type)
        ctas = limit if limit and limit < _MOST_CTAS else None
        self._groups = {
            path: new_group("tccl", ctas, TIMEOUT_S, None, **OPTIONS[path])
            for path in dict.fromkeys(check.path for check in self.checks)
        }
        self._gemms = Gemms(device)
        self._heap = self._heap_for(*(check.parts for check in self.checks))
        self._cases: list[Case] = []
        self._calls, self._problem = 0, ""

    def _heap_for(self, *mixes: tuple[Part, ...]) -> torch.Tensor:
        size = max(sum(part.heap_bytes(self._rank.count) for part in parts) for parts in mixes)
        return torch.empty(size, dtype=torch.uint8, device=self._rank.device)

    def _note(self, problem: str) -> None:
        if problem and not self._problem:
            self._problem = f"rank {self._rank.index}: {problem}"

    def _run(self, case: Case, mode: str) -> None:
        self._note(case.run(mode))
        tccl.check()
        self._calls += case.calls

    def _conclude(self, path: str, collective: str) -> bool:
        problem = first_complaint(self._problem)
        self._rank.report(Outcome(path, collective, self._calls, problem))
        self._calls, self._problem = 0, ""
        return not problem

    def run_check(self, check: Check) -> bool:
        case = Case(self._rank, self._groups[check.path], check.parts, self._heap, self._gemms)
        self._cases.append(case)
        for mode in self._modes:
            self._run_until_on_path(check, case, mode)
        for mode in self._modes:
            self._run(case, mode)
        return self._conclude(check.path, check.collective)

    def _run_until_on_path(self, check: Check, case: Case, mode: str) -> None:
        patience_s = _SHARING_S if check.path in ("direct", "tma_reduce") else 0
        give_up = None
        while True:
            delta = CounterDelta([case.group], self._rank.device)
            self._run(case, mode)
            give_up = give_up or time.monotonic() + patience_s
            paths = delta.gained()
            good = check.took_its_path(set(paths)) and paths.total() >= case.calls
            astray, late = over_ranks([not good, time.monotonic() >= give_up])
            if late or not astray:
                break
        if not good:
            reasons = ", ".join(delta.gained("staged_because"))
            counted = f"{dict(paths)}" + (f" (staged because: {reasons})" if reasons else "")
            self._note(f"{case.calls} {mode} calls were counted as {counted}")

    def check_barrier(self) -> bool:
        """Each rank in turn comes late, and nobody may leave before it has come."""
        rank = self._rank
        for straggler in range(rank.count):
            key = f"barrier/{straggler}"
            if rank.index == straggler:
                time.sleep(0.02)
                rank.store.set(key, "")
                rank.store.get(key)  # Setting alone does not wait for the store.
            dist.barrier(self._groups["mixed"])
            self._calls += 1
            if not rank.store.check([key]):
                self._note(f"left a barrier before rank {straggler} came")
        return self._conclude("mixed", "barrier")

    def soak(self, seconds: float) -> None:
        self._soak_round(0)  # Whatever is set up lazily is now there.
        before = held_resources(self._rank.device)
        start = time.monotonic()
        for number in itertools.count(1):
            self._soak_round(number)
            elapsed, failed = over_ranks([time.monotonic() - start, bool(self._problem)])
            self._rank.report(Soaking(elapsed, self._calls))
            if failed or elapsed >= seconds:
                break
        after = held_resources(self._rank.device)
        gains = over_ranks([after[name] - before[name] for name in before])
        growth = dict(zip(before, gains, strict=True))
        self._rank.report(Growth(growth))
        self._problem = self._problem or leaks(growth)
        self._conclude("mixed", "soak")

    def _soak_round(self, number: int) -> None:
        *forced, mixed = self._cases
        for _ in range(_MIXED_RUNS[self._rank.device.type]):
            self._run(mixed, self._modes[-1])
        for mode in self._modes:
            self._run(forced[number % len(forced)], mode)
        if number % _SLOW_ROUND == 0:
            self._run(mixed, "eager")
            self._run_on_new_memory()
            torch.cuda.empty_cache()

    def _run_on_new_memory(self) -> None:
        """An allocation is shared, used and retired."""
        count = 1 << 22 if self._rank.device.type == "cuda" else 1 << 16
        parts = (Part(Shape("all_reduce", count, "float32"), calls=2),)
        case = Case(self._rank, self._groups["mixed"], parts, self._heap_for(parts), self._gemms)
        for _ in range(4):
            self._run(case, "eager")

    def close(self) -> None:
        self._cases.clear()
        dist.barrier()
        for group in self._groups.values():
            dist.destroy_process_group(group)
