"""Residual add and RMSNorm as one Triton kernel, in place, like vLLM's fused_add_rms_norm."""

import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_WARP = 256  # 16 bytes a thread in a 16-bit type
_MOST_WARPS = 32


@triton.jit
def _kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(x + at, inside, 0.0) + tl.load(residual + at, inside, 0.0)
    gain = tl.load(weight + columns, inside, 0.0)
    tl.store(residual + at, total, inside)
    wide = total.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / width + eps)
    tl.store(x + at, normed.to(gain.dtype) * gain, inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """All are contiguous. The norm replaces `x`, and the sum `residual`."""
    width = weight.numel()
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // _ELEMENTS_PER_WARP, 1), _MOST_WARPS)
    _kernel[(x.numel() // width,)](x, residual, weight, eps, width, block, num_warps=warps)
    return x, residual
