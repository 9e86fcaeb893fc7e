"""Cuts dispatched rows into the blocks of vLLM's grouped GEMM. They need no sorting."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Blocks(NamedTuple):
    """A block's rows belong to one expert. A row past the last one is padding."""

    rows: Tensor
    experts: Tensor
    used_rows: Tensor  # in the blocks that have any


@triton.jit(do_not_specialize=["padding"])
def _cut(
    counts: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    used_rows: tl.tensor,
    padding: tl.tensor,
    local: tl.constexpr,
    lanes: tl.constexpr,
    size: tl.constexpr,
) -> None:
    block, each, within = tl.program_id(0), tl.arange(0, lanes), tl.arange(0, size)
    count = tl.load(counts + each, each < local, 0)
    blocks = (count + size - 1) // size
    earlier = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(earlier.to(tl.int32))
    first = tl.sum(tl.where(earlier, count - blocks * size, 0)) + block * size
    end = tl.sum(tl.where(each <= expert, count, 0))
    tl.store(rows + block * size + within, tl.where(first + within < end, first + within, padding))
    tl.store(experts + block, expert)
    tl.store(used_rows, tl.sum(blocks) * size, block == 0)


def cut_into_blocks(counts: Tensor, max_rows: int, size: int) -> Blocks:
    """`counts` are a dispatch's. It takes one launch, since a decode step feels every other."""
    local = len(counts)
    most = min(max_rows, (max_rows + local * (size - 1)) // size)
    blocks = Blocks(counts.new_empty(most * size), counts.new_empty(most), counts.new_empty(1))
    _cut[(most,)](counts, *blocks, max_rows, local, triton.next_power_of_2(local), size)
    return blocks
