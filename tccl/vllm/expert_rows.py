"""Each dispatched row's expert, in one launch: a decode step feels every further one."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS = 32


@triton.jit(do_not_specialize=["rows"])
def _label(
    counts: tl.tensor,
    ids: tl.tensor,
    ones: tl.tensor,
    rows: tl.tensor,
    first: tl.constexpr,
    experts: tl.constexpr,
    local: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
) -> None:
    own, row = tl.arange(0, padded), tl.program_id(0) * block + tl.arange(0, block)
    ends = tl.cumsum(tl.load(counts + own, own < local, 0), 0)
    passed = tl.sum(((ends[None, :] <= row[:, None]) & (own < local)[None, :]).to(tl.int32), 1)
    tl.store(ids + row, (first + passed) % experts, row < rows)
    tl.store(ones + row, 1.0, row < rows)


def label_rows(counts: Tensor, first: int, experts: int, ids: Tensor, ones: Tensor) -> None:
    """Fills `ids` and `ones`. `counts` are of this rank's experts, from `first` on.

    Rows past the counts get the next rank's first expert, and so are not computed here.
    """
    sizes = (first, experts, len(counts), triton.next_power_of_2(len(counts)), _ROWS)
    _label[(triton.cdiv(len(ids), _ROWS),)](counts, ids, ones, len(ids), *sizes)
