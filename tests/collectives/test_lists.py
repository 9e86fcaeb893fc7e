"""Lists of separate tensors are read and written where they are."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import tccl
from harness import KIB, Call, Case, cuda_only, on_ranks, until_unstaged

LISTED = ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")


@on_ranks(2)
def test_a_list_needs_no_temporary(me):
    calls = [Call(me, Case(form, count)) for form in LISTED for count in (10, 300 * KIB)]
    me.warm_up()
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        for call in calls:
            call.launch()
    assert not {event.name for event in profiled.events()} & {"aten::empty", "aten::copy_"}
    for call in calls:
        call.verify()


@pytest.mark.parametrize("skew", [0, 1])
@on_ranks(3)
def test_a_pull_takes_lists(me, skew):
    group = me.group(path="pull")
    for form in LISTED[:2]:
        call, seeds = Call(me, Case(form, 8 * KIB, skew=skew), group), itertools.count()
        for _ in range(2):
            call.check(next(seeds))
        if me.device.type == "cuda":
            until_unstaged(me, group, lambda call=call, seeds=seeds: call.check(next(seeds)))
    assert tccl.stats(group)["pulled_calls"] >= 4


@on_ranks(3)
def test_each_rank_chooses_between_a_list_and_a_tensor(me):
    for count in (8, 256 * KIB):
        blocks = [me.full(count, -1) for _ in range(me.size)]
        blocks[me.rank].fill_(me.rank)
        whole, total = torch.cat(blocks), me.full(count, -1)
        if me.rank % 2:
            dist.all_gather_into_tensor(whole, blocks[me.rank])
            dist.reduce_scatter_tensor(total, whole)
            blocks = whole.chunk(me.size)
        else:
            dist.all_gather(blocks, blocks[me.rank])
            dist.reduce_scatter(total, blocks)
        assert [block.unique().tolist() for block in blocks] == [[0], [1], [2]]
        assert total.unique().tolist() == [me.size * me.rank]


@on_ranks(3)
def test_one_tensor_for_every_rank_ends_with_the_last(me):
    same = me.full(1000, -1)
    dist.all_gather([same] * me.size, me.full(1000, me.rank))
    assert same.unique().tolist() == [2]


@cuda_only
@on_ranks(2)
def test_only_a_future_of_a_gathered_list_takes_memory(me):
    me.warm_up()
    block, blocks = me.full(KIB, me.rank), [me.full(KIB, -1) for _ in range(me.size)]
    before = torch.cuda.memory_allocated()
    first, second = (dist.all_gather(blocks, block, async_op=True) for _ in range(2))
    second.wait()
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(first.get_future().wait()[0], torch.stack(blocks))
    assert torch.equal(second.result()[0], torch.stack(blocks))


@cuda_only
@on_ranks(2)
def test_each_replay_stacks_a_gathered_list_anew(me):
    me.warm_up()
    block, blocks = me.full(KIB, 0), [me.full(KIB, -1) for _ in range(me.size)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work = dist.all_gather(blocks, block, async_op=True)
        work.get_future()
        work.wait()
    for value in (10, 20):
        block.fill_(value + me.rank)
        graph.replay()
        assert work.result()[0][:, 0].tolist() == [value, value + 1]
