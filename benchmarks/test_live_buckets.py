"""A large job's gradients: more live buckets than the cap on shared cudaMalloc memory."""

from functools import partial

import torch
import torch.distributed as dist
from steps import CTAS, compare_steps, show_steps

from tccl.tools.harness.backends import new_group
from tccl.tools.harness.collectives import RankView
from tccl.tools.harness.timing import over_ranks
from tccl.tools.harness.workload import Shape, Workload

BUCKET_BYTES = 25 << 20  # DDP's default


class Gradients:
    def __init__(self, comparison, backend, buckets):
        self.groups = [new_group(backend, CTAS, comparison.timeout_s)]
        self._buckets = buckets
        self._tensors = [tensor for bucket in buckets for tensor, _ in bucket.buffers()]

    def step(self):
        reduce = partial(dist.all_reduce, group=self.groups[0], async_op=True)
        for work in [reduce(tensor) for tensor in self._tensors]:
            work.wait()

    def outcome(self):
        """The number of wrong elements."""
        for bucket in self._buckets:
            bucket.refill()
        self.step()
        return over_ranks([sum(bucket.count_wrong() for bucket in self._buckets).item()], "sum")[0]


def reduce_buckets(comparison, baseline, count, size):
    rank = comparison.rank
    shape, view = Shape("all_reduce", size // 2, "bfloat16"), RankView(rank.index, rank.count)
    allocate = partial(torch.empty, size, dtype=torch.uint8, device=rank.device)
    buckets = [Workload(shape, view, allocate(), slots=1) for _ in range(count)]
    for bucket in buckets:
        bucket.refill()
    makers = {name: partial(Gradients, comparison, name, buckets) for name in ("tccl", baseline)}
    compare_steps(comparison, f"{count * size / 2**30:.3g} GiB a rank", makers, rounds=2)


def test_live_buckets(bench, allocator):
    buckets = ((20 << 30) // BUCKET_BYTES, BUCKET_BYTES) if bench.on_gpu else (3, 1 << 20)
    figures = bench.run(
        reduce_buckets, bench.baseline, *buckets, ranks=2, deadline_s=35, allocator=allocator
    )
    [both] = show_steps(bench, f"AllReduce of live bf16 buckets, {allocator}", "#wrong", figures)
    assert [figure.outcome for figure in both] == [0, 0]
