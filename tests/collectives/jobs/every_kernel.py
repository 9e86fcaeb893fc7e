"""A few calls of every collective on every path: little enough for a slow checking tool."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

import tccl
from tccl import moe, ops
from tccl.tools.harness.collectives import COLLECTIVES, RankView, torch_call
from tccl.tools.harness.counters import warm_up
from tccl.tools.harness.workload import Shape, Workload

GROUPS = [
    {"path": "one_shot"},
    {"path": "two_shot"},
    {"path": "pull"},
    {"path": "direct", "gate": "always"},
    {"path": "direct", "reduction": "tma"},
    {"path": "staged", "staging_bytes": 1 << 20},
]
CASES = [(13, "int8", True), (9001, "bfloat16", True), (4096, "float32", False)]
# racecheck does not see that one lane's arrival at a barrier speaks for its whole warp, so it takes
# each reuse of a pipeline's stage for a race.
CASES += [] if "racecheck" in sys.argv else [(300_000, "bfloat16", False)]

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("gloo")
torch.cuda.set_device(device)
view = RankView(dist.get_rank(), dist.get_world_size())
heap = torch.zeros(16 << 20, dtype=torch.uint8, device=device)
paths = set()


def map_the_heap():
    """To the sanitizer, memory that is mapped while a kernel runs is out of that kernel's bounds.
    A capture has it mapped with none running."""
    group = dist.new_group(backend="tccl")
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        dist.all_reduce(heap, group=group)
    deadline = time.monotonic() + 20
    while not tccl.stats(group)["memory"]["mapped_segments"]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    dist.barrier()


def reduce_scatter_into_float32(group, counts):
    """Several counts make a coalesced call."""
    inputs = [heap[index << 20 :].view(torch.bfloat16)[: 2 * n] for index, n in enumerate(counts)]
    outputs = [heap[(8 + index) << 20 :].view(torch.float32)[:n] for index, n in enumerate(counts)]
    for tensor in inputs:
        tensor.fill_(1.5)
    with dist._coalescing_manager(group):
        for output, tensor in zip(outputs, inputs, strict=True):
            dist.reduce_scatter_tensor(output, tensor, group=group)
    assert all(output.eq(3).all() for output in outputs), counts


def normalize_and_route(group):
    x = heap[:4096].view(torch.bfloat16).view(4, 512).fill_(1)
    normed, total = ops.all_reduce_add_rms_norm(x, x.clone(), x[0].clone(), 0.0, group)
    assert (normed.unique().tolist(), total.unique().tolist()) == ([1], [3])
    rows, _, route = moe.dispatch(x, torch.tensor([[0, 3]] * 4, device=device), 4, group)
    rows = heap[1 << 20 :].view(x.dtype)[: rows.numel()].view_as(rows).copy_(rows)
    assert moe.combine(rows, None, route).eq(2).all()


map_the_heap()
for settings in GROUPS:
    group = dist.new_group(backend="tccl", pg_options=tccl.Options(max_ctas=3, **settings))
    warm_up(torch_call("all_reduce", view, *[heap[:65536]] * 2, group), [group], device, limit_s=20)
    for name, (count, dtype, skewed) in itertools.product(COLLECTIVES, CASES):
        shape = Shape(name, count, dtype, in_place=False)
        work = Workload(shape, view, heap[shape.skew_bytes(view.rank) * skewed :], slots=1)
        work.refill()
        torch_call(name, view, *next(work.buffers()), group)()
        assert work.count_wrong() == 0, (settings, shape)
    for counts in [(20_001,), (9, 0, 30_000)]:
        reduce_scatter_into_float32(group, counts)
    normalize_and_route(group)
    paths |= {name for name, tally in tccl.stats(group)["paths"].items() if tally["calls"]}
print(f"rank {view.rank} ran {' '.join(sorted(paths))}\n", end="")
dist.destroy_process_group()
