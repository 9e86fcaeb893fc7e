"""Groups that tccl cannot serve go to NCCL or gloo, and their inner groups come back."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tccl
from harness import Case, check, counting, cpu_only, on_ranks
from harness.forms import FORMS
from process_group.test_groups import check_on_tccl
from process_group.test_messages import Message, exchange, ring

# Sums of integers are the same in any order, and both NCCL and gloo have all these forms.
SUM = Case("all_reduce", 1000, torch.int32)
FORMS_OF_BOTH = sorted(set(FORMS) - {"reduce", "reduce_scatter", "all_to_all"})
HANDED_ON_CASES = [
    Case(form, 1000, torch.int32, root=1, async_op=async_op)
    for form in FORMS_OF_BOTH
    for async_op in (False, True)
]


def init_on_two_hosts(me):
    os.environ["TCCL_HOST_ID"] = str(1 + me.rank // 2)
    me.init(bind=True, timeout_s=30)


@on_ranks(4, init=False, reuse=False, timeout_s=60)
def test_calls_across_hosts(me):
    """Where ranks share a GPU this needs NCCL 2.32 or later, which LD_PRELOAD can supply."""
    init_on_two_hosts(me)
    with counting(me) as taken:
        for case in HANDED_ON_CASES:
            check(me, case)
        exchange(me, ring(me), 1000)
        dist.barrier()
    assert not taken.calls


@on_ranks(4, init=False)
def test_groups_inside_a_host_come_back_to_tccl(me):
    init_on_two_hosts(me)
    assert "host" in tccl.stats()["handed_on"]
    said = [line for line in me.output().splitlines() if re.match("tccl.*host", line)]
    assert len(said) == (me.rank == 0)

    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("across", "inside"))
    check_on_tccl(me, mesh.get_group("inside"))
    assert tccl.stats(mesh.get_group("across"))["handed_on"]


@cpu_only
@on_ranks(3)
def test_one_rank_elsewhere_hands_the_group_on_for_all(me):
    group = me.group(host_id=1 + (me.rank == 2))
    assert len(set(me.meet(tccl.stats(group)["handed_on"])) - {None}) == 1
    check(me, SUM, group)
    gathered = [None] * 3
    dist.all_gather_object(gathered, me.rank, group)
    assert gathered == [0, 1, 2]
    message = Message(me, 0, 2, 100)
    if me.rank == 0:
        message.send(group=group)
    elif me.rank == 2:
        message.receive(group=group)
        message.verify()
    check_on_tccl(me, None)


@on_ranks(2)
def test_fallback_error_refuses(me):
    with pytest.raises(dist.DistBackendError, match="host"):
        me.group(host_id=1 + me.rank, fallback="error")
    check_on_tccl(me, None)


@cpu_only
@on_ranks(17, reuse=False)
def test_more_ranks_than_tccl_serves(me):
    assert "16" in tccl.stats()["handed_on"]
    check(me, SUM)


@cpu_only
@on_ranks(2)
def test_sparse_tensors_reach_the_backend_that_serves_them(me):
    sparse = torch.eye(3)[me.rank].to_sparse()
    dist.all_reduce(sparse, group=me.group(host_id=me.rank))
    assert sparse.to_dense().tolist() == [1, 1, 0]
