"""The figures of `tccl bench vllm`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tccl.tools.bench.serving import speed_up
from tccl.tools.bench.vllm.plan import STEP
from tccl.tools.harness.results import Result, group_by, spread_text


@dataclass(frozen=True)
class VllmResult(Result):
    """Tokens are counted over the batch."""

    COMMAND = "tccl bench vllm"
    CASE = ("workload", "input_tokens", "output_tokens", "batch")
    HEADER = ("arm", "batch", "tokens/s", "p50 ms", "p99 ms", "tccl calls", "same tokens", "spread")
    ROW = "{:<23} {:>5} {:>10} {:>9} {:>9} {:>10} {:>11} {:>6}"

    backend: str
    workload: str
    input_tokens: int
    output_tokens: int
    batch: int
    tokens_per_s: float  # generated tokens over the whole time, prompts included
    p50_ms: float  # between a sequence's tokens
    p99_ms: float
    tccl_calls: int  # in one round, or in the step
    same_tokens: float | None = None  # the share that the first backend also generated
    spread: float | None = None  # from the slowest round's speed to the fastest's, over the median

    def title(self, hardware: str) -> str:
        if self.workload == STEP.name:
            return "step (one decode step's graph, by the GPU's clock)"
        return f"{self.workload} ({self.input_tokens} in, {self.output_tokens} out)"

    def cells(self, by_key: Mapping[object, Any]) -> Sequence[object]:
        times = (f"{self.tokens_per_s:.1f}", f"{self.p50_ms:.3f}", f"{self.p99_ms:.3f}")
        same = "-" if self.same_tokens is None else f"{self.same_tokens:.0%}"
        spread = "-" if self.spread is None else f"{self.spread:.1%}"
        return self.backend, self.batch, *times, self.tccl_calls, same, spread

    @staticmethod
    def summary(results: Sequence[Any]) -> Iterator[str]:
        """The geometric mean over the batches, and their range."""
        by_key = {result.key: result for result in results}
        for (workload, other), own in group_by(results, lambda r: (r.workload, r.backend)).items():
            if ratios := list(filter(None, (speed_up(result, by_key) for result in own))):
                yield f"# {workload}: tccl has {spread_text(ratios)} the speed of {other}"
