"""What is to be measured, and how much of it fits in memory."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import LlamaConfig

from tccl.tools.bench.decode.source import ModelError
from tccl.tools.harness.backends import cta_limit
from tccl.tools.harness.results import size_text
from tccl.tools.launch import own_sms_variables, shares_gpu

_SHAPES = {  # width, that of the MLP, heads, heads of keys
    "cuda": (4096, 14336, 32, 8),  # Llama 3.1 8B
    "cpu": (128, 256, 8, 4),
}
_NCCL_BUDGETS = (8, 16, 32)
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_MODELS_AT_ONCE = 3
_BATCH_STEPS, _BATCH_GROWTH = 32, 4  # The search goes from `tokens` / 32 to `tokens` x 4.


def default_config(device: str, layers: int) -> Any:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    settings: dict[str, Any] = dict(zip(names, _SHAPES[device], strict=True))
    return LlamaConfig(num_hidden_layers=layers, **settings)


def is_tensor_parallel(scheme: str) -> bool:
    return scheme.startswith("tp")


def baseline_budgets(ranks: int, device: str) -> tuple[int | None, ...]:
    """The last is NCCL's own. On a shared GPU it leaves a quarter of the SMs, or NCCL may hang."""
    if device == "cpu":
        return (None,)
    limit = (limit := cta_limit(ranks, device)) and limit * 3 // 4
    return *(budget for budget in _NCCL_BUDGETS if not limit or budget < limit), limit


def variables_for(scheme: str, ranks: int, device: str) -> dict[str, str]:
    """On SMs of its own, a rank runs two kernels in turn. Only `tp` never has two at once."""
    if not shares_gpu(ranks, device):
        return {}
    queues = {_QUEUES: os.environ.get(_QUEUES, "8")}  # as on a GPU of its own, for FSDP2's streams
    return queues | (own_sms_variables(ranks, device) if scheme == "tp" else {})


@dataclass(frozen=True)
class Plan:
    """Of one rank count. A budget of None is the library's own, and `free_bytes` are a rank's."""

    config: Any
    layers: int
    ranks: int
    schemes: Sequence[str]
    tokens: int
    baseline_budgets: Sequence[int | None]
    rounds: int
    free_bytes: int
    budget: int | None = None
    profiles: bool = False

    def refusal(self, scheme: str) -> str:
        """Why the scheme cannot split this model, if it cannot."""
        names = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
        sizes = {name: getattr(self.config, name) for name in names} | {"--tokens": self.tokens}
        for name, size in sizes.items() if is_tensor_parallel(scheme) else ():
            if size % self.ranks:
                return f"{name} is {size}, which the ranks cannot share evenly"
        return ""

    def most_layers(self) -> int:
        """Up to `layers`. Raises ModelError if not one fits."""
        for layers in range(self.layers, 0, -1):
            smaller = replace(self, layers=layers)
            if all(smaller.most_tokens(scheme) >= self.tokens for scheme in self.schemes):
                return layers
        free = size_text(max(self.free_bytes, 0))
        raise ModelError(f"not one layer fits a rank's {free} at {self.tokens} tokens")

    def token_unit(self) -> int:
        return min(math.ceil(self.tokens / _BATCH_STEPS / self.ranks) * self.ranks, self.tokens)

    def most_tokens(self, scheme: str) -> int:
        """By an estimate of the memory, with one layer more for what passes."""
        config, width = self.config, self.config.hidden_size
        heads = config.num_attention_heads + config.num_key_value_heads
        weights = width * (2 * heads * config.head_dim + 3 * config.intermediate_size)
        token_bytes = 36 * width + 8 * config.intermediate_size
        # A weight's bytes in each model, with its gradient and AdamW's; and those in flight.
        if is_tensor_parallel(scheme):
            resting, passing = 8 / self.ranks, 0
            token_bytes += 4 * width * self.ranks
        else:
            resting, passing = (8, 2) if scheme == "ddp" else (16 / self.ranks, 8)
        fixed = weights * _MODELS_AT_ONCE * (self.layers * resting + passing)
        fitting = (self.free_bytes - fixed) / ((self.layers + 1) * token_bytes)
        return min(int(fitting), _BATCH_GROWTH * self.tokens)
