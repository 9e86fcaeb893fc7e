"""Read from tccl's counters which path calls took."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import tccl
from tccl.tools.harness.collectives import Call
from tccl.tools.harness.timing import over_ranks, synchronize


class CounterDelta:
    """What the counters of some tccl groups have gained since this was made."""

    def __init__(self, groups: Sequence[Any], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self._before = self._read()

    def _read(self) -> Counter[tuple[str, str, str]]:
        synchronize(self._device)
        totals: Counter[tuple[str, str, str]] = Counter()
        for group in self._groups:
            tccl.check()
            stats = tccl.stats(group)
            for section in ("paths", "staged_because"):
                for name, units in stats[section].items():
                    totals.update({(section, name, unit): n for unit, n in units.items()})
        return totals

    def gained(self, section: str = "paths", unit: str = "calls") -> Counter[str]:
        gains = self._read() - self._before
        return Counter({key[1]: n for key, n in gains.items() if key[::2] == (section, unit)})

    def direct_share(self) -> float:
        """Of the bytes in calls too large for LL packets."""
        moved = self.gained(unit="bytes")
        direct = moved["direct"] + moved["tma_reduce"]
        return direct / max(direct + moved["staged"], 1)


def warm_up(run: Call, groups: Sequence[Any], device: torch.device, limit_s: float = 2) -> None:
    """Repeats `run` until no rank of the tccl `groups` is still sharing the memory it meets."""
    give_up = time.monotonic() + limit_s
    while True:
        delta = CounterDelta(groups, device)
        run()
        reasons = delta.gained("staged_because")
        sharing, late = over_ranks(
            [reasons["first_use"] + reasons["mapping"], time.monotonic() > give_up]
        )
        if late or not sharing or device.type == "cpu":
            return
