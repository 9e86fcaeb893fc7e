"""tccl.LocalGroup: one thread drives all ranks. On one GPU, its device appears several times."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import tccl
from harness import MIB, capture, cuda_only, each_allocator, on_ranks, oracle
from harness.values import make_terms
from ops.case import assert_same

in_one_process = on_ranks(1, init=False)


def devices_for(me, ranks):
    gpus = torch.cuda.device_count()
    return [f"cuda:{rank % gpus}" if me.cuda else "cpu" for rank in range(ranks)]


def spread(rows, group):
    return [row.to(device, copy=True) for row, device in zip(rows, group.devices, strict=True)]


def assert_rows(tensors, rows):
    for tensor, row in zip(tensors, rows, strict=True):
        assert_same(tensor.cpu(), row)


def check_collectives(group, count):
    ranks = len(group.devices)
    terms = make_terms("spread", torch.bfloat16, ranks, ranks * count, count, "cpu")
    blocks, root = terms.view(ranks, ranks, count), ranks - 1
    total = oracle.reduce(terms, "SUM")

    group.all_reduce(tensors := spread(terms, group))
    assert_rows(tensors, [total] * ranks)
    group.reduce(tensors := spread(terms, group), root, dist.ReduceOp.MAX)
    assert_rows(tensors, [*terms[:root], oracle.reduce(terms, "MAX")])
    group.broadcast(tensors := spread(terms, group), root)
    assert_rows(tensors, [terms[root]] * ranks)

    small, large = spread(blocks[0], group), spread(terms, group)
    group.reduce_scatter(small, large)
    assert_rows(small, total.view(ranks, count))
    group.all_gather(large, small)
    assert_rows(large, [total] * ranks)
    group.all_to_all(large, spread(terms, group))
    assert_rows(large, blocks.transpose(0, 1).flatten(1))
    group.scatter(small, spread(terms, group)[root], root)
    assert_rows(small, blocks[root])
    group.gather(large[0], small, 0)
    assert_same(large[0].cpu(), terms[root])


@each_allocator
@pytest.mark.parametrize("ranks", [1, 2, 4])
@in_one_process
def test_every_collective_is_exact(me, ranks):
    with tccl.LocalGroup(devices_for(me, ranks)) as group:
        for count in (0, 1, 1001, MIB + 3):
            check_collectives(group, count)
        paths = group.stats(ranks - 1)["paths"]
    assert paths["staged"]["calls"] == 0
    assert ranks == 1 or paths["direct"]["calls"] > 0


@in_one_process
def test_strided_tensors_and_options(me):
    with tccl.LocalGroup(devices_for(me, 2), tccl.Options(path="staged")) as group:
        wholes = spread(torch.ones(2, 8), group)
        group.all_reduce([whole[::2] for whole in wholes])
        assert_rows(wholes, torch.tensor([[2.0, 1.0] * 4] * 2))
        assert group.stats()["paths"]["staged"]["calls"] == 1


@in_one_process
def test_bad_input_touches_nothing(me):
    for devices, words in [
        ([], "has 0 devices"),
        (["cpu"] * 17, "has 17 devices"),
        (["cpu", "cuda:0"], "all GPUs, or all the host"),
        (["cuda"], "expected 'cpu' or 'cuda:N'"),
        (["meta"], "expected 'cpu' or 'cuda:N'"),
    ]:
        with pytest.raises(ValueError, match=words):
            tccl.LocalGroup(devices)
    with tccl.LocalGroup(devices_for(me, 2)) as group:
        a, b = spread(torch.ones(2, 4), group)
        for tensors, words in [
            ([a], "got a list of 1, expected a list of 2"),
            (a, "got one tensor"),
            ([a, b[:3]], "rank 1 has all_reduce of 3 float32"),
            ([a, b.to("meta")], "on device meta"),
            ([a, a], "must not overlap|expected cuda:1"),
        ]:
            with pytest.raises(ValueError, match=words):
                group.all_reduce(tensors)
        with pytest.raises(ValueError, match="root"):
            group.broadcast([a, b], 2)
        with pytest.raises(ValueError, match="rank is 2"):
            group.stats(2)
        group.all_reduce([a, b])
        assert_rows([a, b], torch.full((2, 4), 2.0))
    with pytest.raises(dist.DistBackendError, match="has been destroyed"):
        group.all_reduce([a, b])


@in_one_process
def test_tensors_of_different_types_are_refused_even_if_only_moved(me):
    with tccl.LocalGroup(devices_for(me, 2)) as group:
        a, b = spread(torch.ones(2, 4), group)
        with pytest.raises(TypeError, match=r"rank 1 has dtype torch\.float32"):
            group.broadcast([a.view(torch.complex64), b], 0)


@cuda_only
@in_one_process
def test_a_graph_holds_all_ranks_of_one_gpu(me):
    with tccl.LocalGroup([me.device] * 2) as group:
        tensors = spread(torch.ones(2, MIB), group)
        group.all_reduce(tensors)
        graph = capture(lambda: group.all_reduce(tensors))
        for value in range(3):
            for tensor in tensors:
                tensor.fill_(value)
            graph.replay()
            assert_rows(tensors, torch.full((2, MIB), 2.0 * value))


@cuda_only
@in_one_process
def test_ranks_that_could_not_run_at_once_are_refused(me):
    with pytest.raises(dist.DistBackendError, match=r"4 ranks share a GPU .* max_ctas must be"):
        tccl.LocalGroup([me.device] * 4, tccl.Options(max_ctas=64))


def test_blocking_launches_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.raises(ValueError, match="under CUDA_LAUNCH_BLOCKING=1"):
        tccl.LocalGroup(["cuda:0", "cuda:0"])


def test_a_process_may_end_with_its_group_open():
    script = "import tccl, torch; g = tccl.LocalGroup(['cpu'] * 2); t = torch.ones(2, 1)"
    script += "; g.all_reduce(list(t)); print(t.sum().item())"
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"4.0\n"
