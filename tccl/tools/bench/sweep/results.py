"""The figures of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tccl.tools.harness.results import Result


def bus_factor(collective: str, ranks: int) -> float:
    """As in nccl-tests: what a ring sends over one link for each byte of the message."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if collective in ("broadcast", "reduce", "send_recv", "all_to_all_uneven"):
        return 1
    return (ranks - 1) / ranks


@dataclass(frozen=True)
class SweepResult(Result):
    """Times are the slowest rank's, for one call. None is not measured."""

    COMMAND = "tccl bench"
    CASE = ("collective", "ranks", "max_ctas", "mode", "in_place", "dtype", "bytes")
    HEADER = ("size (B)", "arm", "time", "algbw", "busbw", "#wrong", "p50", "p99", "SMs", "path")
    ROW = "{:>11} {:<16} {:>9} {:>8} {:>8} {:>6} {:>9} {:>9} {:>4}  {}"

    backend: str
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
    def algbw(self) -> float:
        """GB/s."""
        return self.bytes / self.time_us / 1e3

    @property
    def busbw(self) -> float:
        return self.algbw * bus_factor(self.collective, self.ranks)

    def title(self, hardware: str) -> str:
        place = "in place" if self.in_place else "out of place"
        budget = f", at most {self.max_ctas} CTAs" if self.max_ctas else ""
        sharing = ", ranks share one GPU" if self.ranks_per_gpu > 1 else ""
        return (
            f"{self.collective}, {self.dtype}, {place}, {self.mode}{budget}; "
            f"{self.ranks} ranks on {hardware}{sharing}; times in us, bandwidths in GB/s"
        )

    def cells(self, by_key: Mapping[object, Any]) -> Sequence[object]:
        speeds = (f"{figure:.2f}" for figure in (self.time_us, self.algbw, self.busbw))
        tails = (f"{self.p50_us:.2f}", f"{self.p99_us:.2f}")
        ran = (self.ctas or "-", self.path or "-")
        return self.bytes, self.backend, *speeds, self.wrong, *tails, *ran
