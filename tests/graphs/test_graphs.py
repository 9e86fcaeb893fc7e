"""Collectives in CUDA graphs."""

import ctypes

import pytest
import torch
import torch.distributed as dist

from harness import (
    MIB,
    Call,
    Case,
    capture,
    check,
    check_path,
    counting,
    cuda_only,
    each_allocator,
    on_ranks,
    until_unstaged,
)
from harness.forms import every_variant
from harness.steps import occupy_stream
from tccl.tools.harness import timing

pytestmark = cuda_only
each_path = pytest.mark.parametrize("path", ["one_shot", "staged", "direct"])


def opened(me, **settings):
    group = me.group(**settings)
    me.warm_up(group)
    return group


@each_path
@on_ranks(2, 3, 8)
def test_every_collective_replays_between_eager_calls(me, path):
    group = opened(me, path=path)
    for case in every_variant(20_001, root=1, async_op=me.size == 3):
        call = Call(me, case, group)
        graph = capture(call.run)
        check_path(call, path, graph.replay)
        call.check(seed=101)
        call.check(seed=102, launch=graph.replay)


@each_path
@on_ranks(4)
def test_a_thousand_replays_on_changing_inputs(me, path):
    group = opened(me, path=path)
    count = 30_001
    ramp = torch.arange(count, dtype=torch.int32, device=me.device)
    mine, gathered = me.full(count, 0, torch.int32), me.full(4 * count, 0, torch.int32)
    wrong = torch.zeros((), dtype=torch.int64, device=me.device)

    def step():
        dist.all_reduce(mine, dist.ReduceOp.PRODUCT, group)
        dist.all_gather_into_tensor(gathered, mine, group)

    graph = capture(step)
    if path == "direct":
        until_unstaged(me, group, graph.replay)
    with counting(me, group) as taken:
        for replay in range(1000):
            torch.add(ramp, replay + me.rank, out=mine)
            graph.replay()
            base = ramp + replay
            wrong += (gathered.view(4, count) != base * (base + 1) * (base + 2) * (base + 3)).sum()
    assert wrong.item() == 0
    assert taken.calls == {path: 2000}


def edges_in(graph):
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    driver = ctypes.CDLL("libcuda.so.1")
    assert not driver.cuGraphGetEdges_v2(handle, None, None, None, ctypes.byref(count))
    return count.value


@on_ranks(2)
def test_awaited_calls_make_a_chain_and_lose_no_work_between(me):
    group, calls = opened(me, path="two_shot"), 20
    total, aside = me.full(9000, 0), me.full(9000, 0)

    def awaited(between=lambda: None):
        work = dist.all_reduce(total, group=group, async_op=True)
        between()
        work.wait()

    def slowly_aside():
        torch.cuda._sleep(10_000_000)
        aside.add_(1)

    steps = [lambda: total.fill_(1), *[awaited] * (calls - 1), lambda: awaited(slowly_aside)]
    slowly_aside()
    me.sync()
    with torch.cuda.stream(torch.cuda.Stream()):
        # One into each call, and one into the node that says that the replay has ended.
        assert edges_in(timing.capture([awaited] * calls)) == calls + 1
        graph = timing.capture([*steps, lambda: total.add_(aside)])
    for replay in range(3):
        graph.replay()
        assert total.unique().tolist() == [2**calls + 2 + replay]


@on_ranks(4)
def test_one_graph_of_many_calls_on_two_groups(me):
    groups = [opened(me), opened(me)]
    cases = every_variant(300) + every_variant(MIB // 4, async_op=True, root=3)
    calls = [Call(me, case, groups[index % 3 == 0]) for index, case in enumerate(cases)]

    def step():
        for work in [call.launch() for call in calls]:
            if work:
                work.wait()

    graph = capture(step)
    for seed in range(6):
        for call in calls:
            call.fill(seed)
        graph.replay()
        for call in calls:
            call.verify()


@each_allocator
@on_ranks(2)
def test_a_captured_call_turns_direct_by_itself(me):
    me.warm_up()
    source, result = me.full(8 * MIB, 0), me.full(8 * MIB, 0)

    def step():
        temporary = source * 2  # In the graph's own pool, which no eager call has met.
        dist.all_reduce(temporary)
        result.copy_(temporary)

    graph = capture(step)

    def replay():
        value = next(me.numbers)
        source.fill_(value + me.rank)
        graph.replay()
        assert result.min() == result.max() == 4 * value + 2

    assert until_unstaged(me, None, replay).calls == {"direct": 1}


@on_ranks(2)
def test_capturing_runs_nothing_and_needs_no_peer(me):
    me.warm_up()
    call = Call(me, Case("all_reduce", MIB))
    for rank in range(me.size):
        if rank == me.rank:
            with counting(me) as taken:
                graph = capture(call.run)
            assert not taken.calls
        me.meet()
    call.check(seed=1, launch=graph.replay)


@on_ranks(2)
def test_graphs_replay_in_any_order_and_may_be_dropped(me):
    me.warm_up()
    calls = [Call(me, Case("all_reduce", count)) for count in (10, 50_000, MIB)]
    graphs = {index: capture(call.run) for index, call in enumerate(calls)}
    for seed, index in enumerate([2, 0, 0, 1, 2, 1]):
        calls[index].check(seed, graphs[index].replay)
    del graphs[1]
    calls[1].check(seed=7)
    calls[2].check(seed=8, launch=graphs[2].replay)


@on_ranks(2)
def test_replays_and_eager_calls_on_other_streams_keep_their_order(me):
    me.warm_up()
    before, replayed, after = (Call(me, Case("all_reduce", MIB + extra)) for extra in range(3))
    graph = capture(replayed.run)
    side = torch.cuda.Stream()
    for seed in range(4):
        for call in (before, replayed, after):
            call.fill(seed)
        me.sync()
        with torch.cuda.stream(side):
            occupy_stream(0.03 * (seed % 2 == me.rank))
            before.run()
        graph.replay()
        after.run()
        me.sync()
        for call in (before, replayed, after):
            call.verify()


@on_ranks(3)
def test_messages_replay_between_eager_ones(me):
    sent, received = me.full(MIB + 1, 0), me.full(MIB + 1, 0)

    def step():
        batch = [
            dist.P2POp(dist.isend, sent, me.next),
            dist.P2POp(dist.irecv, received, me.previous),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    step()
    graph = capture(step)
    for value in range(20):
        sent.fill_(10 * value + me.rank)
        launch = graph.replay if value % 3 else step
        launch()
        assert received.min() == received.max() == 10 * value + me.previous


@on_ranks(2)
def test_a_replay_reads_the_premul_factor_anew(me):
    me.warm_up()
    tensor, factor = me.full(1000, 0), me.full(1, 0)
    op = dist._make_nccl_premul_sum(factor)
    graph = capture(lambda: dist.all_reduce(tensor, op))
    for value in (0.5, 3):
        tensor.fill_(me.rank + 1)
        factor.fill_(value)
        graph.replay()
        assert tensor.unique().tolist() == [3 * value]


@on_ranks(2)
def test_first_use_under_capture_raises_and_spoils_nothing(me):
    tensor = me.full(10, 1)

    def step():
        tensor.add_(1)
        with pytest.raises((ValueError, dist.DistBackendError), match="captur"):
            dist.all_reduce(tensor)

    capture(step)
    check(me, Case("all_reduce", 10))


@on_ranks(2, init=False)
def test_with_device_id_the_first_call_may_be_captured(me):
    me.init(bind=True)
    call = Call(me, Case("all_reduce", 1000))
    call.check(seed=1, launch=capture(call.run).replay)


@on_ranks(2, 4)
def test_launches_of_every_kind_feed_each_other_back_to_back(me):
    """Each launch starts before the last has ended, on the shared memory that others have left."""
    group = opened(me)
    large = me.full(MIB, 0, torch.int32)
    small, passed = large[-64:], me.full(64, 0, torch.int32)
    ring = [
        dist.P2POp(dist.isend, small, (me.rank + 1) % me.size, group),
        dist.P2POp(dist.irecv, passed, (me.rank - 1) % me.size, group),
    ]

    def step():
        for _ in range(3):
            dist.all_reduce(large, group=group)
            dist.all_reduce(small, group=group)
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            dist.all_reduce(passed, group=group)

    step()
    graph = capture(step)
    for value in range(1, 200):
        large.fill_(value)
        graph.replay()
        assert (large[:-64] == value * me.size**3).all()
        assert (passed == value * me.size**7).all()
