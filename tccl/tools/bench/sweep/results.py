"""The figures of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tccl.tools.harness.results import Result

# What runs before each timed call.
AFTER = {"fill": "after a fill", "gemm": "after a GEMM and a fill", "call": "back to back"}


def bus_factor(collective: str, ranks: int) -> float:
    """As in nccl-tests: what a ring sends over one link for each byte of the message."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if collective in ("broadcast", "reduce", "send_recv", "all_to_all_uneven"):
        return 1
    return (ranks - 1) / ranks


@dataclass(frozen=True)
class SweepResult(Result):
    """Times are the slowest rank's, for one call. None is not measured.

    The defaults of the last three describe files of version 1, and logs of nccl-tests.
    """

    COMMAND = "tccl bench"
    VERSION = 2
    CASE = (
        *("collective", "ranks", "max_ctas", "mode", "in_place", "dtype", "bytes"),
        *("after", "own_sms", "norm_width"),
    )
    HEADER = ("size (B)", "arm", "time", "algbw", "busbw", "#wrong", "p50", "p99", "SMs", "path")
    ROW = "{:>11} {:<19} {:>9} {:>8} {:>8} {:>6} {:>9} {:>9} {:>4}  {}"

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
    after: str = "call"
    own_sms: bool = False
    norm_width: int | None = None

    def __post_init__(self) -> None:
        if self.after not in AFTER:
            raise ValueError(f"after is {self.after!r:.60}, none of {', '.join(AFTER)}")

    @property
    def norm(self) -> str:
        return f"with add and norm of width {self.norm_width}" if self.norm_width else ""

    @property
    def sharing(self) -> str:
        if self.ranks_per_gpu == 1:
            return ""
        return "ranks share one GPU" + (", each on its own SMs" if self.own_sms else " and its SMs")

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
        work = f"{self.collective} {self.norm}".strip()
        where = ", ".join(filter(None, (f"{self.ranks} ranks on {hardware}", self.sharing)))
        times = "times in us" if self.after == "call" else "times are the us that a call adds"
        return (
            f"{work}, {self.dtype}, {place}, {self.mode}{budget}, {AFTER[self.after]}; "
            f"{where}; {times}, bandwidths in GB/s"
        )

    def cells(self, by_key: Mapping[object, Any]) -> Sequence[object]:
        speeds = (f"{figure:.2f}" for figure in (self.time_us, self.algbw, self.busbw))
        tails = (f"{self.p50_us:.2f}", f"{self.p99_us:.2f}")
        ran = (self.ctas or "-", self.path or "-")
        return self.bytes, self.backend, *speeds, self.wrong, *tails, *ran
