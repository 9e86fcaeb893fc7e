"""The add and norm that other libraries' AllReduces are timed with."""

import torch

from harness import each_engine, on_ranks


@each_engine
@on_ranks(1)
def test_the_triton_kernel_agrees_with_torch(me):
    from tccl.tools.bench.decode import (  # Triton reads its variable on import.
        add_norm,
        add_norm_kernel,
    )

    torch.manual_seed(0)
    # Triton's interpreter cannot add in bfloat16.
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * me.cuda):
        for width in (96, 1536, 8192):
            x, residual = torch.randn(2, 3, 2, width, dtype=dtype, device=me.device)
            weight = torch.randn_like(x[0, 0])
            normed, total = add_norm.add_rms_norm(x, residual.clone(), weight, 0.5)
            found = add_norm_kernel.add_rms_norm(x, residual, weight, 0.5)
            assert torch.equal(found[1], total)
            torch.testing.assert_close(found[0], normed, atol=1e-5, rtol=8 * torch.finfo(dtype).eps)
