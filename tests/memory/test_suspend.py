"""A sleeping server gives the workspace back, and goes on where it stopped."""

import pytest
import torch.distributed as dist

import tccl
from harness import MIB, Call, Case, capture, check, cuda_only, on_ranks, within
from memory.test_sharing import free_bytes
from process_group.test_messages import exchange, ring


@on_ranks(2)
def test_calls_are_right_after_resume(me):
    for seed in range(3):
        tccl.suspend()  # The first time, the group has not used its device yet.
        dist.barrier()
        tccl.resume()
        check(me, Case("all_reduce", 100), path="one_shot", seed=seed)
        check(me, Case("all_gather_into_tensor", MIB), seed=seed)
        exchange(me, ring(me), 100_000, seed)


@cuda_only
@pytest.mark.whole_gpu
@on_ranks(2)
def test_suspend_gives_the_workspace_back_and_graphs_stay_valid(me):
    group = me.group(staging_bytes=256 * MIB, path="staged")
    call = Call(me, Case("all_reduce", MIB), group)
    call.check(seed=0)
    graph = capture(call.run)
    call.check(seed=1, launch=graph.replay)
    awake, free = tccl.stats(group)["memory"], free_bytes(me)

    tccl.suspend(group)
    asleep = tccl.stats(group)["memory"]
    assert (awake["suspended"], asleep["suspended"]) == (0, 1)
    assert awake["workspace_bytes"] >= 256 * MIB
    assert free_bytes(me) >= free + 240 * MIB
    with pytest.raises(ValueError, match="suspended"):
        call.run()

    squatter = me.full(64 * MIB, 7)  # It may well get the workspace's memory.
    tccl.resume(group)
    call.check(seed=2, launch=graph.replay)
    call.check(seed=3)
    assert squatter.min() == squatter.max() == 7


@cuda_only
@pytest.mark.parametrize("early", ["send", "recv", "replayed_send"])
@on_ranks(2)
def test_suspend_refuses_while_a_message_lacks_an_end(me, early):
    me.warm_up()
    tensor = me.full(1000, 5 + me.rank)
    exchange(me, [(0, 1)], 100)

    def own_end():
        return dist.irecv(tensor, 0) if me.rank else dist.isend(tensor, 1)

    first = me.rank == (early == "recv")
    if first and early == "replayed_send":
        graph = capture(lambda: own_end().wait())
        graph.replay()
    elif first:
        own_end()
    missing = "sent" if early == "recv" else "received"
    with within(2), pytest.raises(ValueError, match=f"rank 0 to rank 1 has not been {missing}"):
        tccl.suspend()
    if not first:
        own_end()
    tccl.suspend()
    assert tensor.unique().tolist() == [5]
    tccl.resume()
    exchange(me, ring(me), 100_000)


@cuda_only
@on_ranks(2)
def test_a_replay_while_suspended_fails_the_group(me):
    me.warm_up()
    call = Call(me, Case("all_reduce", MIB))
    graph = capture(call.run)
    tccl.suspend()
    me.meet()  # Or a replay could fail the group before a peer has suspended it.
    graph.replay()
    me.sync()
    with pytest.raises(dist.DistBackendError, match="suspended"):
        tccl.check()
