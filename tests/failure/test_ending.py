"""Destroying a group at an awkward moment, and a failure that nobody looks at."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import tccl
from failure.helpers import Trial, each_mode, fails
from harness import MIB, Call, Case, capture, check, cpu_only, cuda_only, on_ranks, within
from harness.marks import CUDA
from harness.scripts import run_script, torchrun


@on_ranks(3)
def test_destroy_lets_calls_in_flight_complete(me):
    group = me.group()
    me.warm_up(group)
    cases = [Case("all_reduce", count, async_op=True) for count in (10, MIB, 100, MIB // 2)]
    calls = [Call(me, case, group) for case in cases]
    me.meet()
    time.sleep(0.1 * me.rank)
    for call in calls:
        call.launch()
    dist.destroy_process_group(group)
    me.sync()
    for call in calls:
        call.verify()


@on_ranks(2)
def test_destroy_with_a_call_that_the_peer_will_never_make(me):
    group = me.group()
    me.warm_up(group)
    tensor = me.full(MIB, 1)
    if me.rank == 0:
        dist.all_reduce(tensor, group=group, async_op=True)
    me.meet()
    with within(3), contextlib.nullcontext() if me.rank else fails("rank 1 is gone"):
        dist.destroy_process_group(group)
    if me.rank == 0:
        assert tensor.isnan().all()
        dist.destroy_process_group(group)  # The failure is collected now.
    check(me, Case("all_reduce", MIB))


def post(me, kind, tensor, group):
    if kind == "all_reduce":
        return dist.all_reduce(tensor, group=group, async_op=True)
    if kind == "recv_any":
        return dist.irecv(tensor, group=group)
    operation, _, tag = kind.partition("_tag")
    return (dist.isend if operation == "send" else dist.irecv)(
        tensor, me.next, group, int(tag or 0)
    )


def destroy_with_unmet_work(me, kinds, unmet):
    group = me.group(exit_after_s=0)
    me.warm_up(group)
    tensors = [me.full(4 * MIB, 1) for _ in kinds[me.rank]]  # More than a channel holds.
    me.meet()
    for kind, tensor in zip(kinds[me.rank], tensors, strict=True):
        post(me, kind, tensor, group)
    with within(3):
        dist.destroy_process_group(group)
        me.sync()
    assert f"is destroying the group, and will never meet {unmet} of rank" in me.output()
    check(me, Case("all_reduce", 100))


@pytest.mark.parametrize(
    ("first", "second", "unmet"),
    [
        ("recv", "recv", "a recv"),
        ("send", "send", "a send"),
        ("all_reduce", "recv", "a collective"),
    ],
)
@on_ranks(2)
def test_destroy_while_each_rank_waits_for_the_other(me, first, second, unmet):
    destroy_with_unmet_work(me, ([first], [second]), unmet)


@cpu_only
@pytest.mark.parametrize(
    ("kinds", "unmet"),
    [(["recv_any"], "a recv from any rank"), (["send_tag1", "recv_tag2"], "a recv")],
)
@on_ranks(2)
def test_destroy_with_receives_that_only_the_host_has(me, kinds, unmet):
    destroy_with_unmet_work(me, (kinds, kinds), unmet)


@on_ranks(2)
def test_a_barrier_against_a_rank_that_destroys_with_a_receive_pending(me):
    group = me.group(exit_after_s=0)
    me.warm_up(group)
    tensor = me.full(10, 1)
    me.meet()
    if me.rank == 0:
        dist.irecv(tensor, 1, group)
        dist.destroy_process_group(group)
    else:
        with within(3), fails("rank 0 is destroying the group", "a collective of rank 1"):
            dist.barrier(group)


@on_ranks(2)
def test_destroy_waits_for_a_message_that_is_only_late(me):
    group = me.group()
    me.warm_up(group)
    tensor = me.full(1000, 5 + me.rank)
    me.meet()
    time.sleep(me.rank)
    post(me, "send" if me.rank else "recv", tensor, group)
    dist.destroy_process_group(group)
    me.sync()
    assert tensor.unique().tolist() == [6]


@each_mode
@pytest.mark.parametrize("by", ["ctrl_c", "abort"])
@on_ranks(2)
def test_a_destroy_that_waits_can_be_ended(me, mode, by):
    group = me.group()
    trial = Trial(me, Case("all_reduce", MIB, async_op=mode == "eager"), mode, group)
    me.meet()
    if me.rank == 0:
        trial.launch() if mode == "eager" else trial.start()
        end = group.abort if by == "abort" else lambda: os.kill(os.getpid(), signal.SIGINT)
        threading.Timer(0.2, end).start()
        ending = contextlib.nullcontext() if by == "abort" else pytest.raises(KeyboardInterrupt)
        with within(1.5, least_s=0.15), ending:
            dist.destroy_process_group(group)
        with within(1):
            me.sync()
        assert trial.tensors[0].isnan().all()
    me.meet()


@each_mode
@on_ranks(2)
def test_an_exit_on_an_exception_waits_for_no_call(me, mode):
    """On the GPU, the call of the group that closes first is queued behind the other's."""
    groups = [me.group(), me.group()]
    case = Case("all_reduce", MIB, async_op=not me.cuda)
    trials = [Trial(me, case, mode, group) for group in groups]
    me.meet()
    if me.rank == 0:
        for trial in trials:
            trial.launch() if mode == "eager" else trial.start()
        with within(1.5), mock.patch.object(sys, "last_value", RuntimeError(), create=True):
            tccl.registration._close_groups()
            me.sync()
        assert all(trial.tensors[0].isnan().all() for trial in trials)
        assert me.output().count("rank 0 aborted the group") == len(groups)
    me.meet()


def test_an_exit_without_destroy_completes_calls_beside_a_fork_and_a_daemon_thread(device):
    output = run_script(
        torchrun(Path(__file__).parent / "jobs" / "just_exit.py", 2, device), device
    )
    assert "rank 1 has the sum" in output


@each_mode
@on_ranks(2)
def test_a_call_after_the_peer_has_destroyed_the_group(me, mode):
    group = me.group()
    trial = Trial(me, Case("all_reduce", MIB), mode, group)
    me.meet()
    if me.rank == 1:
        dist.destroy_process_group(group)
    me.meet()
    if me.rank == 0:
        with within(5), fails("rank 1"):
            trial.finish()


@cuda_only
@pytest.mark.parametrize("path", ["one_shot", "staged", "direct"])
@on_ranks(2)
def test_replaying_a_graph_whose_group_is_destroyed(me, path):
    group = me.group(path=path)
    trial = Trial(me, Case("all_reduce", 20_000), "replayed", group, path)
    me.meet()
    dist.destroy_process_group(group)
    me.meet()
    squatters = [me.full(8 * MIB, 7) for _ in range(6)]  # They get the workspace's memory.
    successor = me.group(path=path)
    me.warm_up(successor)
    with within(1):
        trial.start()
        me.sync()
    me.meet()
    with fails(f"rank {me.rank} replayed a graph after the group was destroyed"):
        tccl.check()
    tccl.check()
    assert trial.tensors[0].isnan().all()
    assert all(tensor.min() == tensor.max() == 7 for tensor in squatters)
    check(me, Case("all_reduce", 20_000), successor, path)


def fail_unnoticed(me, mode, exit_after_s):
    group = me.group(exit_after_s=exit_after_s)
    me.warm_up(group)
    tensor = me.full(10 + me.rank, 1)

    def step():
        return dist.all_reduce(tensor, group=group, async_op=mode == "eager")

    start = capture(step).replay if mode == "replayed" else step
    me.meet()
    start()


def fail_and_idle(me, mode):
    fail_unnoticed(me, mode, exit_after_s=1)
    time.sleep(4)


@each_mode
def test_an_uncollected_failure_ends_the_process(pools, device, mode):
    outcomes = pools.get(device, mps=False).run(fail_and_idle, 2, {"mode": mode}, dies=(0, 1))
    for outcome in outcomes:
        assert outcome.exit_code != 0
        assert "rank 1 has all_reduce of 11 " in outcome.output
        assert "exit_after_s" in outcome.output.lower()


@each_mode
@on_ranks(2)
def test_the_process_lives_if_it_collects_the_failure_or_opts_out(me, mode):
    fail_unnoticed(me, mode, exit_after_s=me.rank)
    time.sleep(0.5)
    if me.rank == 1:
        with fails("rank 1 has all_reduce of 11 "):
            tccl.check()
    time.sleep(1.3)
    check(me, Case("all_reduce", 10))


ENDINGS = [
    ("cpu", "destroy", 1),
    ("cpu", "exit", 1),
    ("cpu", "atexit", 1),
    ("cpu", "poll", 1),
    ("cpu", "collect", 0),
    ("cpu", "standing_receive", 0),
    *(
        pytest.param("cuda", ending, 1, marks=CUDA.marks)
        for ending in ("destroy", "exit", "replay")
    ),
]


@pytest.mark.parametrize(("device", "ending", "status"), ENDINGS)
def test_the_exit_status_tells_of_a_failure_that_nobody_collected(tmp_path, device, ending, status):
    job = Path(__file__).parent / "jobs" / "end_after_a_failure.py"
    output = run_script([sys.executable, job, device, ending, tmp_path], device)
    assert f"statuses [{status}, {status}]" in output
    assert (tmp_path / "0").read_text() == "never flushed"
