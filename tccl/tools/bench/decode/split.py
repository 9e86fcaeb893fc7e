"""How a model divides among the ranks."""

import copy
import math
from typing import Any

from tccl.tools.bench.decode.source import ModelError


def shard_config(config: Any, ranks: int) -> Any:
    """That of a model as large as one rank's share. Too few KV heads are repeated, as in vLLM."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise ModelError(f"its {kv_heads} KV heads do not divide its {heads} attention heads")
    if not _divides(config, ranks):
        fitting = ", ".join(str(count) for count in range(1, heads + 1) if _divides(config, count))
        raise ModelError(
            f"{ranks} ranks cannot share {heads} attention heads, {kv_heads} KV heads and an MLP "
            f"of {config.intermediate_size}; these numbers of ranks can: {fitting}"
        )
    shard = copy.deepcopy(config)
    shard.num_attention_heads = heads // ranks
    shard.num_key_value_heads = max(kv_heads // ranks, 1)
    shard.intermediate_size = config.intermediate_size // ranks
    return shard


def _divides(config: Any, ranks: int) -> bool:
    kv_heads = config.num_key_value_heads
    if config.num_attention_heads % ranks or config.intermediate_size % ranks:
        return False
    return not (kv_heads % ranks and ranks % kv_heads)


def vocabulary_share(size: int, rank: int, ranks: int) -> slice:
    """All are equally long, so the last may overlap its neighbour. No maximum changes by that."""
    length = math.ceil(size / ranks)
    start = min(rank * length, size - length)
    return slice(start, start + length)
