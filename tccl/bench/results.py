"""The figures of a run."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


def bus_factor(collective: str, ranks: int) -> float:
    """As in nccl-tests: what a ring sends over one link for each byte of the message."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if collective in ("broadcast", "reduce", "send_recv", "all_to_all_uneven"):
        return 1
    return (ranks - 1) / ranks


@dataclass(frozen=True)
class Result:
    """One arm at one size. Times are the slowest rank's, for one call. None is not measured."""

    arm: str
    collective: str
    ranks: int
    max_ctas: int | None
    mode: str
    in_place: bool
    dtype: str
    bytes: int
    time_us: float
    wrong: int | None = None
    p50_us: float | None = None
    p99_us: float | None = None
    ctas: int | None = None
    path: str = ""
    ranks_per_gpu: int = 1

    @property
    def key(self) -> tuple[object, ...]:
        """What was measured."""
        setting = (self.ranks, self.max_ctas, self.mode, self.in_place, self.dtype)
        return (self.arm, self.collective, *setting, self.bytes)

    @property
    def algbw(self) -> float:
        """GB/s."""
        return self.bytes / self.time_us / 1e3

    @property
    def busbw(self) -> float:
        return self.algbw * bus_factor(self.collective, self.ranks)


@dataclass(frozen=True)
class Absence:
    """Why an arm has no figure for `what`."""

    arm: str
    what: str
    reason: str


def size_text(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def printable(text: object) -> str:
    """On one line, with escapes for what cannot be shown."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def spread_text(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
