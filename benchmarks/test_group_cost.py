"""What one more group costs."""

import statistics
import time

import torch
import torch.distributed as dist

import tccl
from tccl.tools.harness.backends import new_group
from tccl.tools.harness.timing import over_ranks, synchronize
from tccl.tools.launch import ranks_per_gpu

MOST_MIB, MOST_MS = 64, 200


def used_mib(device):
    """Of the whole GPU, once all ranks are idle."""
    synchronize(device)
    dist.barrier()
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (0, 0)
    return over_ranks([(total - free) / 2**20])[0]


def make_groups(comparison, count):
    rank = comparison.rank
    neighbours = ranks_per_gpu(rank.count)
    for _ in range(count):
        value = torch.ones(1, device=rank.device)
        before = used_mib(rank.device)
        start = time.perf_counter()
        group = new_group("tccl", None, comparison.timeout_s)
        dist.all_reduce(value, group=group)
        synchronize(rank.device)
        milliseconds = over_ranks([1e3 * (time.perf_counter() - start)])[0]
        assert value.item() == rank.count
        workspace = tccl.stats(group)["memory"]["workspace_bytes"] / 2**20
        comparison.report((milliseconds, (used_mib(rank.device) - before) / neighbours, workspace))


def test_one_more_group(bench):
    costs = bench.run(make_groups, 6, ranks=8 if bench.on_gpu else 2, deadline_s=30)
    rows = [[index, *(f"{figure:.1f}" for figure in cost)] for index, cost in enumerate(costs, 1)]
    header = ["group", "ms", "GPU MiB a rank", "workspace MiB"]
    bench.show("A new group, up to the end of its first call", header, rows)
    milliseconds, mib, _ = zip(*costs[1:], strict=True)  # The first also loads the library.
    if bench.on_gpu:
        assert statistics.mean(mib) < MOST_MIB
        assert statistics.median(milliseconds) < MOST_MS
