"""A store outlives its groups, and what they have left in it misleads no later one."""

import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from failure.helpers import fails
from harness import Case, check, cpu_only, on_ranks


def join(me, folder, timeout_s=15):
    store = dist.FileStore(str(folder / "store"), -1)
    timeout = timedelta(seconds=timeout_s)
    me.select_device()
    dist.init_process_group("tccl", store=store, rank=me.rank, world_size=me.size, timeout=timeout)


def time_out_without(me, folder, absent):
    if me.rank != absent:
        with fails("timed out", f"rank {absent}"):
            join(me, folder, timeout_s=0.5)
        dist.distributed_c10d._world.group_count = 0
    me.meet()


def time_out_and_exit(me, folder, absent):
    time_out_without(me, folder, absent)
    time.sleep(0.2)
    os._exit(0)


def join_in_turn(me, folder, first):
    time.sleep(0.3 * (me.rank != first))
    join(me, folder)
    check(me, Case("all_reduce", 1000))


@pytest.mark.parametrize(("absent", "first"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("size", [2, 3])
def test_a_restart_after_a_rank_never_joined(pools, tmp_path, size, absent, first):
    pool = pools.get("cpu")
    dies = tuple(range(size))
    pool.run(time_out_and_exit, size, {"folder": tmp_path, "absent": absent}, init=False, dies=dies)
    pool.run(join_in_turn, size, {"folder": tmp_path, "first": first}, init=False)


@pytest.mark.parametrize("hosts", [1, 3])
@on_ranks(3, init=False)
def test_the_same_processes_try_again(me, tmp_path, hosts):
    os.environ["TCCL_HOST_ID"] = str(me.rank % hosts)
    time_out_without(me, tmp_path, absent=2)
    time.sleep(0.3 * (me.rank != 2))
    join(me, tmp_path)
    tensor = me.full(4, 1).cpu()
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3] * 4


@cpu_only
@on_ranks(3, init=False, dies=(1,))
def test_a_server_takes_a_new_client_after_the_last_has_died(me, tmp_path):
    """Each process has a default group of its own, and clients are rank 1 of the shared one."""
    dist.init_process_group("tccl", store=dist.HashStore(), rank=0, world_size=1)
    store, kept = dist.FileStore(str(tmp_path / "store"), -1), []
    for client in (1, 2):
        if me.rank in (0, client):
            time.sleep(0.5 * (me.rank == 2))
            group, _ = dist.distributed_c10d._new_process_group_helper(
                2, min(me.rank, 1), [], "tccl", store, f"to {client}", timeout=timedelta(seconds=15)
            )
            kept.append(group)
            tensor = me.full(4, me.rank + 1)
            group.allreduce([tensor]).wait()
            assert tensor.tolist() == [2 + client] * 4
        if client == 1:
            me.meet()
        if me.rank == 1:
            os._exit(0)
