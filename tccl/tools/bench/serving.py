"""The serving workloads of the T-CCL paper, and what bounds a model's speed on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Load:
    """Each sequence has a prompt of `input_tokens`, and generates `output_tokens`."""

    name: str
    input_tokens: int
    output_tokens: int

    def shortened(self, factor: int) -> "Load":
        """Both lengths divided by `factor`. Two tokens remain, so that there is a gap to time."""
        return replace(
            self,
            input_tokens=math.ceil(self.input_tokens / factor),
            output_tokens=max(math.ceil(self.output_tokens / factor), 2),
        )


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    batch: int

    @property
    def message_bytes(self) -> int:
        """The activations of one decoding step, in a 16-bit type."""
        return 2 * self.width * self.batch

    def tokens_per_second(self, all_reduce_us: float) -> float:
        """For each sequence, if a layer's two AllReduces were all that took time."""
        return 1e6 / (2 * self.layers * all_reduce_us)


LOADS = {
    load.name: load for load in (Load("conversation", 1024, 128), Load("decode-heavy", 512, 1024))
}
BATCHES = (1, 2, 4, 8, 16, 32, 64)  # sequences at once


def speed_up(other: Any, by_key: Mapping[Any, Any]) -> float | None:
    """tccl's tokens a second over those of another backend's result."""
    ours = by_key.get(("tccl", other.case), other)
    return None if ours is other else ours.tokens_per_s / other.tokens_per_s
