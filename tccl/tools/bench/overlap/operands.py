"""A product's inputs, and what it must give."""

from functools import partial

import torch
from torch import Tensor

from tccl.overlap.tiling import Product, divide_up

# With inputs of -1, 0 and 1, no partial sum over 16 ranks then passes 256, so none is rounded.
_TERMS = 16


class Operands:
    """`b` is laid out as a linear layer's weight."""

    def __init__(self, product: Product, dtype: str, rank: int, device: torch.device) -> None:
        self.product, self._rank, self._exact = product, rank, False
        self.new = partial(torch.empty, dtype=getattr(torch, dtype), device=device)
        self.gathers = product.collective == "all_gather"
        self.all_a = self.new(product.rows, product.depth).normal_()
        self.a = self._own(self.all_a) if self.gathers else self.all_a
        self.b = self.new(product.columns, product.depth).normal_().T

    def _own(self, rows: Tensor) -> Tensor:
        return rows.chunk(self.product.ranks)[self._rank]

    def make_exact(self) -> None:
        """New inputs, whose zeros would let a GEMM that is being timed draw too little power."""
        if self._exact:
            return
        self._exact = True
        self.expected = self.new(self.product.rows, self.product.columns).zero_()
        others = [] if self.gathers else set(range(self.product.ranks)) - {self._rank}
        for rank in (*others, self._rank):
            torch.manual_seed(0 if self.gathers else rank)
            self.all_a.random_(-1, 2)
            torch.manual_seed(self.product.ranks + rank)
            depths, columns = (torch.arange(size, device=self.b.device) for size in self.b.shape)
            kept = (depths[:, None] + columns) % divide_up(len(depths), _TERMS) == 0
            self.expected += self.all_a @ self.b.random_(-1, 2).mul_(kept)
        if self.product.collective == "reduce_scatter":
            self.expected = self._own(self.expected)
