"""Attention over a KV cache of fixed size, as a function for transformers' AttentionInterface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class LayerCache:
    """Both are (sequences, KV heads, capacity, head width). Prompts have no `position`."""

    keys: Tensor
    values: Tensor
    position: Tensor | None


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    layer_cache: LayerCache,
    **unused: Any,
) -> tuple[Tensor, None]:
    keys, values, position = layer_cache.keys, layer_cache.values, layer_cache.position
    if position is None:
        keys[:, :, : key.shape[2]] = key
        values[:, :, : key.shape[2]] = value
        attended = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return attended.transpose(1, 2), None
    assert mask is not None
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    # The queries of one KV head pose as a sequence, so that its cache is read once and not copied.
    grouped = query.reshape(*keys.shape[:2], -1, keys.shape[3])
    # torch's fused attention would walk each head's whole cache on one SM.
    # The product is scaled before it is rounded, or float16 could overflow.
    scores = torch.baddbmm(mask[0], grouped.flatten(0, 1), keys.flatten(0, 1).mT, alpha=scaling)
    return scores.unflatten(0, keys.shape[:2]).softmax(-1) @ values, None
