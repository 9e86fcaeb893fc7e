"""What `tccl bench decode` measures, and what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tccl.tools.bench.serving import Load, speed_up
from tccl.tools.harness.results import Result

MODES = {"cuda": ("eager", "graph"), "cpu": ("eager",)}
BACKENDS = {"cuda": ("tccl", "nccl", "nccl-torch"), "cpu": ("tccl", "gloo")}
UNFUSED = "tccl-unfused"  # the backend with tccl's AllReduce, and the others' add and norm
# Rounding differs between libraries, and grows through the layers. A wrong sum gives about 1.
MOST_DEVIATION = 0.25


@dataclass(frozen=True)
class Case:
    mode: str
    load: Load
    batch: int

    @property
    def length(self) -> int:
        return self.load.input_tokens + self.load.output_tokens


@dataclass(frozen=True)
class DecodeResult(Result):
    """Tokens are counted over the batch, and times are the slowest rank's."""

    COMMAND = "tccl bench decode"
    CASE = ("mode", "workload", "input_tokens", "output_tokens", "batch")
    HEADER = (
        *("arm", "tokens/s", "p50 ms", "p99 ms", "first ms", "end to end"),
        *("AllReduce us", "ceiling", "deviation", "tccl's speed"),
    )
    ROW = "{:<12} {:>10} {:>8} {:>8} {:>10} {:>12} {:>14} {:>9} {:>11} {:>14}"
    FAILURE = "the logits of {} differ from the first backend's, or are not finite"

    backend: str
    mode: str
    workload: str
    input_tokens: int
    output_tokens: int
    batch: int
    tokens_per_s: float  # from the first token to the last
    end_to_end_tokens_per_s: float  # with the prompts' time
    first_token_ms: float
    p50_ms: float
    p99_ms: float
    all_reduce_us: float
    ceiling_tokens_per_s: float
    deviation: float  # of one step's logits from those of the first backend's eager step

    @property
    def wrong(self) -> bool:
        return not self.deviation <= MOST_DEVIATION

    def title(self, hardware: str) -> str:
        lengths = f"{self.input_tokens} in, {self.output_tokens} out"
        return f"{self.workload} ({lengths}), batch {self.batch}, {self.mode}"

    def cells(self, by_key: Mapping[object, Any]) -> Sequence[object]:
        steps = (f"{self.tokens_per_s:.1f}", f"{self.p50_ms:.3f}", f"{self.p99_ms:.3f}")
        more = (self.first_token_ms, self.end_to_end_tokens_per_s, self.all_reduce_us)
        bounds = (f"{self.ceiling_tokens_per_s:.0f}", f"{self.deviation:.2g}")
        gain = f"{ratio:.2f}x" if (ratio := speed_up(self, by_key)) else "-"
        return self.backend, *steps, *(f"{figure:.1f}" for figure in more), *bounds, gain
