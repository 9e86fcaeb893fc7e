"""tccl against what the memory itself allows."""

import statistics
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tccl.tools.harness.backends import cta_limit, new_group
from tccl.tools.harness.collectives import RankView, torch_call
from tccl.tools.harness.counters import warm_up
from tccl.tools.harness.timing import interleave, time_us
from tccl.tools.harness.workload import Shape, Workload

MIB = 1 << 20
LEAST_SHARE = 0.85
PIPELINES = {"default": {}, "2 x 8 KiB": {"stages": 2, "chunk_bytes": 8192}}


def median_times_us(calls, device):
    samplers = {name: partial(time_us, call, device, 2) for name, call in calls.items()}
    return {name: statistics.median(times) for name, times in interleave(samplers, 5).items()}


def reduce_and_copy(comparison, size):
    rank = comparison.rank
    allocate = partial(torch.empty, dtype=torch.uint8, device=rank.device)
    work = Workload(
        Shape("all_reduce", size // 2), RankView(rank.index, rank.count), allocate(size), 1
    )
    [(tensor, _)] = work.buffers()
    group = new_group("tccl", cta_limit(rank.count, rank.device.type), comparison.timeout_s)
    reduce = partial(dist.all_reduce, tensor, group=group)
    source, target = allocate(2, 0 if rank.index else rank.count * size).random_()
    work.refill()
    warm_up(reduce, [group], rank.device)
    times = median_times_us({"tccl": reduce, "copy": partial(target.copy_, source)}, rank.device)
    work.refill()
    reduce()
    assert work.count_wrong() == 0
    comparison.report(times)


def test_against_a_device_copy(bench, request):
    """On a shared GPU, an AllReduce reads and writes each rank's bytes once, as that copy does."""
    ranks, size = request.config.getoption("ranks"), (256 if bench.on_gpu else 1) * MIB
    [times] = bench.run(reduce_and_copy, size, ranks=ranks, deadline_s=30)
    share = times["copy"] / times["tccl"]
    bench.show(
        f"AllReduce of {size // MIB} MiB on all SMs, against a device copy of all ranks' bytes",
        ["tccl us", "copy us", "share of its speed"],
        [[f"{times['tccl']:.0f}", f"{times['copy']:.0f}", f"{share:.0%}"]],
    )
    assert not bench.on_gpu or share >= LEAST_SHARE


def seen_from_gpu(pinned):
    interface = {"data": (pinned.data_ptr(), False), "shape": pinned.shape, "typestr": "|u1"}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}))


def pull(comparison, size):
    """In a group of one rank, an AllGather is the pipeline alone: one load and one store."""
    device = comparison.rank.device
    on_gpu = device.type == "cuda"
    host = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu).random_()
    sources = {"near": host.to(device), "far": seen_from_gpu(host) if on_gpu else host}
    target = torch.empty_like(sources["near"])
    for pipeline, settings in PIPELINES.items():
        group = new_group("tccl", 1, comparison.timeout_s, **settings)
        calls = {
            name: torch_call("all_gather", RankView(0, 1), source, target, group)
            for name, source in sources.items()
        }
        target.zero_()
        calls["far"]()
        assert target.equal(sources["near"])
        calls["copy"] = partial(target.copy_, host, non_blocking=True)
        times = median_times_us(calls, device)
        comparison.report((pipeline, {name: size / time / 1e3 for name, time in times.items()}))


def test_pulling_from_pinned_host_memory(bench):
    """PCIe's round trip is longer than NVLink's. The small pipeline shows what too few bytes in
    flight would cost."""
    speeds = dict(bench.run(pull, (64 if bench.on_gpu else 1) * MIB, ranks=1, deadline_s=30))
    bench.show(
        "Pulling with one CTA (GB/s)",
        [
            "pipeline",
            "from the GPU's memory",
            "from the host's",
            "the copy engine, from the host's",
        ],
        [
            [pipeline, *(f"{speed:.1f}" for speed in row.values())]
            for pipeline, row in speeds.items()
        ],
    )
    default = speeds["default"]
    assert not bench.on_gpu or default["far"] >= LEAST_SHARE * min(default["near"], default["copy"])
