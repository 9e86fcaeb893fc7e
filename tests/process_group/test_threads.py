"""Threads, forked children and signal handlers beside a group's calls."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import tccl
from failure.helpers import fails
from harness import Case, check, cpu_only, eventually, on_ranks


@on_ranks(2, 3)
def test_a_batch_belongs_to_the_thread_that_opened_it(me):
    def pass_on_host():
        received = torch.zeros(8)
        works = [dist.isend(torch.ones(8) * me.rank, me.next), dist.irecv(received, me.previous)]
        for work in works:
            work.wait()
        return received.unique().tolist()

    received = me.full(8, 0)
    with dist._coalescing_manager(device=me.device):
        dist.isend(me.full(8, 10 + me.rank), me.next)
        assert ThreadPoolExecutor(1).submit(pass_on_host).result() == [me.previous]
        dist.irecv(received, me.previous)
    assert received.unique().tolist() == [10 + me.previous]


@cpu_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("handed_on", [False, True])
@on_ranks(2, 3)
def test_a_forked_child_is_refused_and_the_ranks_notice_nothing(me, handed_on):
    group = me.group(host_id=me.rank * handed_on)
    tensor = me.full(10, 1)
    pending = None if me.rank else dist.all_reduce(tensor, async_op=True)
    uses = [
        lambda: dist.all_reduce(tensor, group=group),
        lambda: dist.isend(tensor, me.next, group),
        lambda: dist.barrier(group),
        lambda: tccl.stats(group),
        lambda: dist.destroy_process_group(group),
        group.abort,
        *([pending.wait] if pending else []),
    ]
    if not (child := os.fork()):
        refusals = 0
        try:
            for use in uses:
                with fails("forked"):
                    use()
                refusals += 1
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(uses)
    me.meet()
    (pending or dist.all_reduce(tensor, async_op=True)).wait()
    assert tensor.unique().tolist() == [me.size]
    check(me, Case("all_reduce", 1000, torch.int32), group)


BLOCKING_CALLS = {
    "all_reduce": lambda me: dist.all_reduce(torch.ones(9)),
    "wait": lambda me: dist.all_reduce(torch.ones(9), async_op=True).wait(),
    "barrier": lambda me: dist.barrier(),
    "new_group": lambda me: me.group(),
}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@on_ranks(2, 3)
def test_a_handler_runs_after_a_blocking_call_and_may_make_another(me, number):
    agreed = []

    def agree_to_stop(*_):
        flag = torch.tensor([me.rank == 0])
        dist.broadcast(flag, 0)
        agreed.append(flag.item())

    before = signal.signal(number, agree_to_stop)
    try:
        for call in BLOCKING_CALLS.values():
            me.meet()
            if me.rank == 0:
                threading.Timer(0.1, os.kill, (os.getpid(), number)).start()
                call(me)
            else:
                time.sleep(0.35)
                call(me)
                signal.raise_signal(number)
            eventually(lambda: agreed, "the handler has run")
            assert agreed.pop() is True
    finally:
        signal.signal(number, before)


@cpu_only
@on_ranks(2, 3)
def test_callbacks_that_wait_do_not_starve_each_other(me):
    futures, all_running = [], threading.Barrier(12, timeout=10)
    if me.rank:
        me.meet()
    for _ in range(all_running.parties):
        future = dist.all_reduce(me.full(4, 1), async_op=True).get_future()
        futures.append(future if me.rank else future.then(lambda _: all_running.wait()))
    if me.rank == 0:
        me.meet()
        assert sorted(future.wait() for future in futures) == list(range(all_running.parties))


@contextlib.contextmanager
def no_new_threads():
    """Their stacks would not fit the address space."""
    libc, before, huge = ctypes.CDLL(None), *(ctypes.create_string_buffer(128) for _ in range(2))
    for attributes in (before, huge):
        assert libc.pthread_getattr_default_np(attributes) == 0
    libc.pthread_attr_setstacksize(huge, ctypes.c_size_t(1 << 60))
    assert libc.pthread_setattr_default_np(huge) == 0
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(before)


@cpu_only
@on_ranks(2, reuse=False)
def test_a_thread_that_cannot_start_is_a_named_error(me):
    tensor = me.full(4, 1)
    with no_new_threads(), fails("starting a thread for callbacks"):
        dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, async_op=True).wait()

    if me.rank:
        me.meet()
    release = threading.Event()
    with no_new_threads():
        first, second = (dist.all_reduce(tensor, async_op=True).get_future() for _ in range(2))
        if me.rank == 0:
            first.then(lambda _: release.wait(10))
            me.meet()
            with pytest.raises(RuntimeError, match="starting a thread for callbacks"):
                second.wait()
    release.set()

    group = me.group()
    me.meet()
    with no_new_threads(), fails("starting the thread tccl-calls"):
        dist.all_reduce(tensor, group=group, async_op=True)
