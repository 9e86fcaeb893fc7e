"""The decode step's attention."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from harness import on_ranks
from tccl.tools.bench.decode.attention import LayerCache, attend


@on_ranks(1)
def test_float16_scores_that_fit_only_once_they_are_scaled(me):
    width, scaling = 128, 128**-0.5
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 2, 1, 16, width, generator=generator).mul(30).half().to(me.device)
    newest = keys[:, :, 3:4].clone(), values[:, :, 3:4].clone()
    query, mask = newest[0].repeat(1, 2, 1, 1), keys.new_zeros(1, 1, 1, 16)
    assert (query.float() @ keys.float().mT).max() > torch.finfo(torch.float16).max

    cache = LayerCache(keys, values, torch.tensor([3], device=me.device))
    attended, _ = attend(None, query, *newest, mask, scaling=scaling, layer_cache=cache)
    expected = scaled_dot_product_attention(
        query.float(), keys.float(), values.float(), enable_gqa=True
    )
    torch.testing.assert_close(attended, expected.half().view_as(attended))
