"""A wait ends: at the timeout, by abort or by Ctrl-C. Until then a rank may be late."""

import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from failure.helpers import (
    Trial,
    bulk_paths,
    discard,
    each_mode,
    fails,
    is_as_a_failure_leaves_it,
    settle,
)
from harness import MIB, Case, check, on_ranks, within
from harness.forms import every_variant
from tccl import ops


@each_mode
@on_ranks(4)
def test_ranks_that_never_call_are_named_with_their_last_calls(me, mode):
    for path in ("one_shot", "two_shot", *bulk_paths(me)):
        group = me.group(path=path)
        trial = Trial(me, Case("all_reduce", 20_000), mode, group, path, timeout_s=1)
        me.warm_up(group)
        me.meet()
        if me.rank in (0, 2):
            words = ("timed out after 1 s", r"ranks? 1\b", r"\b3\b", "last call.*all_reduce of 77")
            with within(2, least_s=0.7), fails(*words) as failure:
                trial.finish()
            assert not re.search(r"rank [02] \(", str(failure.value))
            assert is_as_a_failure_leaves_it(trial), trial.case
        discard(me, group)


@pytest.mark.parametrize("path", ["one_shot", "two_shot"])
@on_ranks(3)
def test_a_fused_norm_blames_only_the_missing_rank(me, path):
    """The row ends inside a group, so some threads wait for other threads alone."""
    group, x = me.group(path=path), me.full(900, 1).float()
    me.warm_up(group)
    group.set_timeout(timedelta(seconds=0.5))
    me.meet()
    if me.rank != 1:
        with within(1.4, least_s=0.3), fails(r"waiting for rank 1 \([^()]*(\(SUM\))?\)$"):
            ops.all_reduce_add_rms_norm(x, x, x, 1e-6, group)
            settle(me)
    discard(me, group)


@each_mode
@on_ranks(2)
def test_a_late_peer_writes_nothing_after_the_call_has_failed(me, mode):
    for path in ("one_shot", *bulk_paths(me)):
        group = me.group(path=path)
        trial = Trial(me, Case("all_gather_into_tensor", 30_000), mode, group, path, timeout_s=1)
        me.meet()
        if me.rank == 0:
            with fails("timed out", "rank 1"):
                trial.finish()
            for buffer in trial.buffers:  # As if the allocator had handed the memory on.
                buffer.raw.fill_(7)
            me.sync()
        me.meet()
        if me.rank == 1:
            with within(1), fails("timed out", "rank 1"):
                trial.finish()
        me.meet()
        if me.rank == 0:
            assert all(buffer.raw.unique().tolist() == [7] for buffer in trial.buffers)
        discard(me, group)


@on_ranks(2)
def test_a_message_that_never_comes(me):
    group = me.group()
    me.warm_up(group)
    tensor = me.full(1000, 1)
    (dist.recv if me.rank else dist.send)(tensor, 1 - me.rank, group)
    me.sync()
    group.set_timeout(timedelta(seconds=0.5))
    if me.rank == 1:
        with within(1.5, least_s=0.4), fails("timed out", "rank 0"):
            dist.recv(tensor, 0, group)
            settle(me)


@on_ranks(3)
def test_a_rank_that_never_joins_the_group(me):
    if me.rank != 1:
        with within(2, least_s=0.7), fails("timed out", "rank 1"):
            me.group(timeout_s=1)
    me.meet()
    check(me, Case("all_reduce", 10))


@each_mode
@on_ranks(3)
def test_a_rank_may_be_late_within_the_timeout(me, mode):
    for late, path in enumerate(("one_shot", "two_shot", *bulk_paths(me))):
        trial = Trial(me, Case("all_reduce", 20_000), mode, me.group(path=path), path, timeout_s=2)
        me.meet()
        time.sleep(1 if me.rank == late % me.size else 0)
        trial.finish()
        trial.verify()


@each_mode
@on_ranks(3, timeout_s=90)
def test_abort_from_another_thread_ends_every_collective(me, mode):
    for index, case in enumerate(every_variant(30_000, root=1)):
        paths = ("one_shot", *bulk_paths(me))
        path = paths[index % len(paths)]
        group = me.group(path=path)
        trial = Trial(me, case, mode, group, path)
        me.meet()
        if me.rank != 2:
            aborter = threading.Timer(0.15, group.abort if me.rank == 1 else lambda: None)
            aborter.start()
            with within(1.15), fails("rank 1 aborted"):
                trial.finish()
            aborter.join()
            if not case.in_place:
                assert is_as_a_failure_leaves_it(trial), trial.case
        discard(me, group)
    check(me, Case("all_reduce", MIB))


@on_ranks(2)
def test_abort_by_a_rank_that_is_in_no_call_ends_a_receive(me):
    me.warm_up()
    tensor = me.full(1000, 1)
    me.meet()
    if me.rank == 0:
        time.sleep(0.15)
        dist.group.WORLD.abort()
        return
    with within(1.15), fails("rank 0 aborted"):
        dist.recv(tensor, 0)
        settle(me)


BLOCKING_WAITS = {
    "barrier": lambda me: dist.barrier(),
    "wait": lambda me: dist.all_reduce(me.full(9, 1), async_op=True).wait(timedelta(seconds=10)),
    "host_all_reduce": lambda me: dist.all_reduce(me.full(9, 1).cpu()),
    "host_recv": lambda me: dist.recv(me.full(9, 1).cpu(), 1),
    "new_group": lambda me: me.group(),
}


@pytest.mark.parametrize("wait", BLOCKING_WAITS)
@on_ranks(2)
def test_ctrl_c(me, wait):
    me.warm_up()
    if me.rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with within(1.2), pytest.raises(KeyboardInterrupt):
            BLOCKING_WAITS[wait](me)
        dist.group.WORLD.abort()
