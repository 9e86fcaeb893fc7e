"""Calls follow CUDA's streams, leave the host free, and get along with other kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from harness import MIB, Call, Case, cuda_only, on_ranks, until_unstaged, with_env
from harness.steps import occupy_stream

pytestmark = cuda_only


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_a_call_follows_earlier_work_and_precedes_later_work(me, async_op):
    me.warm_up()
    tensor = me.full(MIB, 0)
    me.sync()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_stream(0.05 + 0.05 * me.rank)
        tensor.fill_(me.rank + 1)
        work = dist.all_reduce(tensor, async_op=async_op)
        if async_op:
            work.wait()
        assert tensor.clone().unique().tolist() == [3]


@on_ranks(2)
def test_wait_orders_the_stream_that_calls_it(me):
    me.warm_up()
    tensor = me.full(MIB, me.rank + 1)
    occupy_stream(0.1)
    work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        assert tensor.clone().unique().tolist() == [3]


@on_ranks(3)
def test_a_group_orders_its_calls_across_streams(me):
    me.warm_up()
    streams = [torch.cuda.Stream() for _ in range(3)]
    cases = [Case("all_reduce", 10 ** (index % 6), async_op=index % 4 == 0) for index in range(24)]
    calls = [Call(me, case, seed=seed) for seed, case in enumerate(cases)]
    me.sync()
    for index, call in enumerate(calls):
        with torch.cuda.stream(streams[(index + me.rank) % 3]):
            occupy_stream(0.005 * (index % 3 == me.rank))
            call.run()
    me.sync()
    for call in calls:
        call.verify()


@on_ranks(2)
def test_the_default_streams_of_two_threads_are_two_streams(me):
    def run(call, late_s):
        me.select_device()
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):  # cudaStreamPerThread
            occupy_stream(late_s)
            call.run()

    me.warm_up()
    calls = [Call(me, Case("all_reduce", count)) for count in (10, 1000)]
    me.sync()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(run, calls[0], 0.2 * me.rank).result()
        second.submit(run, calls[1], 0).result()
        me.sync()
    for call in calls:
        call.verify()


@on_ranks(2)
def test_copies_through_a_temporary_keep_the_groups_order(me):
    me.warm_up()
    for late_s in (0, 0.1):
        tensor = me.full(2 * MIB, me.rank + 1)[::2]
        occupy_stream(late_s * me.rank)
        dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor)
        assert tensor.unique().tolist() == [6]


@on_ranks(2)
def test_a_batch_of_messages_keeps_its_place_among_the_collectives(me):
    me.warm_up()
    for late_s in (0, 0.1):
        total, received = me.full(MIB, me.rank + 1), me.full(MIB, 0)
        occupy_stream(late_s * me.rank)
        dist.all_reduce(total, async_op=True)
        pair = [dist.P2POp(dist.isend, total, me.next), dist.P2POp(dist.irecv, received, me.next)]
        dist.batch_isend_irecv(pair)
        dist.all_reduce(received)
        assert received.unique().tolist() == [6]


@on_ranks(2)
def test_futures_hold_what_nccls_do(me):
    block = me.full(6, me.rank).view(2, 3)
    for outputs in (block.new_empty(2, 2, 3).unbind(), [block.clone(), block.clone()]):
        (stacked,) = dist.all_gather(list(outputs), block, async_op=True).get_future().wait()
        assert torch.equal(stacked, torch.stack([block * 0, block * 0 + 1]))
    (passed,) = (dist.irecv if me.rank else dist.isend)(block, me.next).get_future().wait()
    assert passed.data_ptr() == block.data_ptr()


@on_ranks(2)
def test_the_host_runs_ahead_of_a_peer_that_has_not_called(me):
    me.warm_up()
    cases = [
        Case("all_reduce", count, async_op=odd) for count in (10, MIB) for odd in (False, True)
    ]
    calls = [Call(me, case, seed=seed) for seed, case in enumerate(cases * 5)]
    if me.rank == 1:
        me.meet()
    for call in calls:
        call.run()
    if me.rank == 0:
        assert not torch.cuda.current_stream().query()
        me.meet()
    for call in calls:
        call.verify()


@on_ranks(2)
def test_a_barrier_waits_for_the_collectives_on_the_gpu(me):
    me.warm_up()
    tensor = me.full(MIB, 1)
    occupy_stream(0.2)
    work = dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    assert work.is_completed()


@on_ranks(2, reuse=False)
def test_a_kernel_first_launched_while_a_collective_waits(me):
    """Loading a kernel can wait for those that run, so tccl's must all be loaded beforehand."""
    first, second = me.group(), me.group()
    for group in (first, second):
        me.warm_up(group)
    large, small = me.full(MIB, 1), me.full(MIB, 1, torch.int16)
    calls = [(large, first), (small, second)]
    me.sync()
    works = [dist.all_reduce(x, group=g, async_op=True) for x, g in calls[:: -1 if me.rank else 1]]
    for work in works:
        work.wait()
    if me.rank == 1:
        me.meet()
    work = dist.all_reduce(large, group=first, async_op=True)
    if me.rank == 0:
        me.meet()
    novel = torch.digamma(me.full(10, 1, torch.float64)).cumsum(0)
    work.wait()
    assert (large.unique().tolist(), small.unique().tolist()) == ([4], [2])
    assert novel[-1].item() == pytest.approx(-5.772156649)


@pytest.mark.whole_gpu
@with_env(CUDA_DEVICE_MAX_CONNECTIONS="32")
@on_ranks(2)
def test_sixteen_groups_in_opposite_orders_beside_gemms(me):
    calls = [Call(me, Case("all_reduce", 4 * MIB, async_op=True), me.group()) for _ in range(16)]
    for call in calls:
        me.warm_up(call.group)
    matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device=me.device)
    product = matrix @ matrix
    for seed in range(5):  # The first rounds are staged, the last one direct.
        for call in calls:
            if seed == 4:
                until_unstaged(me, call.group, call.run)
            call.fill(seed)
        works = []
        for call in calls[:: -1 if me.rank else 1]:
            works.append(call.launch())
            torch.matmul(matrix, matrix, out=product)
        for work in works:
            work.wait()
        for call in calls:
            call.verify()
    assert product.float().unique().tolist() == [4096]
