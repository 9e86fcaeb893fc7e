"""The overlap on another library: one call for each window."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tccl.names import all_gather_tensor, reduce_scatter_tensor
from tccl.overlap.tiling import TILE_ROWS, divide_up
from tccl.tools.bench.overlap.operands import Operands


class Windowed:
    """A call needs its window in one piece, so rows are reordered, and that is not timed."""

    def __init__(
        self,
        operands: Operands,
        group: dist.ProcessGroup,
        ours: dist.ProcessGroup,
        sms: int,
        windows: int,
    ) -> None:
        """`ours` only lends its side stream."""
        self._ours = ours
        self._operands, self._group, self._sms = operands, group, sms
        self._product = product = operands.product
        self._bands = divide_up(product.bands, windows)
        self.how = f"{product.windows(self._bands)} windows"
        self._block_rows = self._bands * TILE_ROWS
        self._rows = product.ranks * self._block_rows
        numbers = torch.arange(product.rows, device=operands.a.device).view(product.ranks, -1)
        self._order = torch.cat([part.flatten() for part in numbers.split(self._block_rows, 1)])
        self._a = operands.a if operands.gathers else operands.a[self._order]

    def __call__(self) -> Tensor:
        c = self._operands.new(self._product.rows, self._product.columns)
        return self._gather(c) if self._operands.gathers else self._reduce(c)

    def in_order(self, result: Tensor) -> Tensor:
        scatters = self._product.collective == "reduce_scatter"
        return result if scatters else result[self._order.argsort()]

    def _gather(self, c: Tensor) -> Tensor:
        windows = torch.empty_like(self._operands.all_a).split(self._rows)
        works: list[Any] = [
            all_gather_tensor(window, own, self._group, async_op=True)
            for window, own in zip(windows, self._a.split(self._block_rows), strict=True)
        ]
        for work, window, part in zip(works, windows, c.split(self._rows), strict=True):
            work.wait()
            torch.mm(window, self._operands.b, out=part)
        return c

    def _reduce(self, c: Tensor) -> Tensor:
        from tccl.overlap import gemm, pipelines

        product = self._product
        as_one_block = replace(product, ranks=1, block_rows=product.rows)
        bands = product.ranks * self._bands
        counters = c.new_zeros(as_one_block.windows(bands), dtype=torch.int64)
        scatters = product.collective == "reduce_scatter"
        total = c.new_empty(product.block_rows, product.columns) if scatters else c
        parts = total.split(self._block_rows if scatters else self._rows)
        with pipelines.fork(self._ours, c.device) as side:
            gemm.multiply(as_one_block, self._a, self._operands.b, c, self._sms, bands, counters)
            with torch.cuda.stream(side):
                for counter, window, part in zip(counters, c.split(self._rows), parts, strict=True):
                    gemm.wait(counter, as_one_block.tiles(bands))
                    if scatters:
                        reduce_scatter_tensor(part, window, group=self._group)
                    else:
                        dist.all_reduce(window, group=self._group)
        return total
