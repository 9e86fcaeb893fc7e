"""An overlapped product on changing inputs, and the same GEMM with the plain collective."""

import collections
import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ops.case import assert_same
from tccl.names import all_gather_tensor, reduce_scatter_tensor
from tccl.overlap import pipelines
from tccl.overlap.search import Machine

SMS = 7
each_collective = pytest.mark.parametrize("collective", pipelines.COLLECTIVES)


@contextlib.contextmanager
def gemm_module(me):
    """On the CPU there are no streams, SMs or proxies."""
    from tccl.overlap import gemm  # Only now, since Triton reads its variable on import.

    with contextlib.ExitStack() as stack:
        if not me.cuda:
            machines = dict.fromkeys(pipelines.COLLECTIVES, Machine(SMS, (), 1))
            for module, name, stand_in in [
                (gemm, "_fence_proxy", lambda: None),
                (gemm, "_sync_threads", lambda: None),
                (pipelines, "fork", lambda *_: contextlib.nullcontext()),
                (pipelines, "machines_of", lambda *_: machines),
            ]:
                stack.enter_context(mock.patch.object(module, name, stand_in))
        yield gemm


@contextlib.contextmanager
def products():
    """Counts the pipelines' gathers and reductions."""
    counts = collections.Counter()

    def counted(stock):
        return lambda product, *rest: counts.update([product.collective]) or stock(product, *rest)

    with contextlib.ExitStack() as stack:
        for name in ("gather_and_multiply", "multiply_and_reduce"):
            stack.enter_context(
                mock.patch.object(pipelines, name, counted(getattr(pipelines, name)))
            )
        yield counts


def as_if_it_paid():
    """The pipelines then run in turn."""
    return mock.patch("tccl.overlap.sequence.overlaps", return_value=True)


class OverlapCase:
    def __init__(self, me, product, dtype=torch.float16, by_columns=False, group=None):
        self.me, self.product, self.group = me, product, group or dist.group.WORLD
        self.gathers = product.collective == "all_gather"
        self.new = functools.partial(torch.empty, dtype=dtype, device=me.device)
        self.a = self.new(product.block_rows if self.gathers else product.rows, product.depth)
        self.b = self.new(product.depth, product.columns)
        if by_columns:
            self.b = self.b.T.contiguous().T
        torch.manual_seed(me.rank)
        self.refill()

    def refill(self):
        self.a.normal_()
        self.b.normal_()

    def run(self, schedule):
        return pipelines.run(self.product, schedule, self.group, self.a, self.b)

    def plainly(self, gemm):
        product, a = self.product, self.a
        if self.gathers:
            all_gather_tensor(a := self.new(product.rows, product.depth), self.a, self.group)
        c = self.new(product.rows, product.columns)
        gemm.multiply(product, a, self.b, c, SMS, product.bands)
        if product.collective == "reduce_scatter":
            terms, c = c, self.new(product.block_rows, product.columns)
            reduce_scatter_tensor(c, terms, group=self.group)
        elif not self.gathers:
            dist.all_reduce(c, group=self.group)
        return c

    def check(self, gemm, run):
        self.refill()
        assert_same(run(), self.plainly(gemm))
