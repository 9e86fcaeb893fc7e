"""Ranks that make different calls are all told, at once, who did what."""

import dataclasses
import functools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import tccl
from failure.helpers import (
    Trial,
    bulk_paths,
    discard,
    each_mode,
    fails,
    is_poisoned,
    is_untouched,
    settle,
)
from harness import Call, Case, capture, check, cpu_only, cuda_only, on_ranks, within
from harness.steps import occupy_stream

SMALL = Case("all_reduce", 4096, torch.bfloat16)
LARGE = Case("all_reduce", 600_000, torch.bfloat16)
# What the others call, how rank 2 differs, and the words for rank 2's call and for the others'.
MISMATCHES = [
    (SMALL, {"count": 1000}, "all_reduce of 1000 bfloat16", "4096"),
    (SMALL, {"count": 0}, "all_reduce of 0 bfloat16", "4096"),
    (SMALL, {"count": 600_000}, "600000", "4096"),
    (SMALL, {"dtype": torch.float16}, " float16", "bfloat16"),
    (SMALL, {"op": "MAX"}, "MAX", "SUM"),
    (SMALL, {"form": "broadcast"}, "broadcast", "all_reduce"),
    (Case("broadcast", 100), {"root": 2}, "root 2", "root 0"),
    (LARGE, {"count": 4096}, "4096", "600000"),
    (LARGE, {"count": 600_001}, "600001", "600000"),
    (LARGE, {"op": "AVG"}, "AVG", "SUM"),
    (LARGE, {"form": "all_gather_into_tensor"}, "all_gather", "all_reduce"),
    (Case("reduce", 300_000, root=1), {"root": 3}, "root 3", "root 1"),
    (Case("all_gather", 300_000), {"uneven": True}, "uneven", "all_gather"),
]


@each_mode
@on_ranks(4, timeout_s=90)
def test_every_kind_of_difference(me, mode):
    for usual, changes, odd_words, usual_words in MISMATCHES:
        odd = dataclasses.replace(usual, **changes)
        group = me.group()
        trials = [
            Trial(me, case, mode, group, "direct" if me.cuda and case.count > 10**5 else None)
            for case in (usual, odd)
        ]
        trial = trials[me.rank == 2]
        me.meet()
        words = (
            rf"call \d+: .*rank 2 has [^;]*{odd_words}",
            rf"ranks 0, 1, 3 have .*{usual_words}",
        )
        with within(1), fails(*words):
            trial.finish()
        poisoned = is_poisoned(trial)
        if me.cuda:
            assert poisoned or (mode == "eager" and is_untouched(trial))
            assert sum(me.meet(poisoned)) >= 2
        else:
            assert is_untouched(trial)
        discard(me, group)
    check(me, SMALL)


@each_mode
@on_ranks(3)
def test_a_block_of_all_to_all_that_its_receiver_does_not_expect(me, mode):
    for path in bulk_paths(me):
        group = me.group(path=path)
        trial = Trial(me, Case("all_to_all_single", 90_000, uneven=True), "eager", group, path)
        received, sent = trial.tensors
        expected = [10, 10, 7 if me.rank == 1 else 10]
        step = functools.partial(
            dist.all_to_all_single, received[: sum(expected)], sent[:30], expected, [10] * 3, group
        )
        start = capture(step).replay if mode == "replayed" else step
        me.meet()
        with within(1), fails("rank 1", "rank 2"):
            start()
            settle(me)
        discard(me, group)


@pytest.mark.parametrize("expected", [999, 3_000_000])
@on_ranks(2)
def test_a_message_of_another_size(me, expected):
    me.warm_up()
    memory = me.full(expected + 100, 5)
    me.meet()
    with within(1), fails("rank 0", "rank 1", "4000 bytes"):
        if me.rank == 0:
            dist.send(me.full(1000, 1), 1)
            me.warm_up()  # A small send may end before its receiver has looked at it.
        else:
            dist.recv(memory[:expected], 0)
        settle(me)
    assert memory[expected:].tolist() == [5] * 100


@cpu_only
@on_ranks(2)
def test_a_barrier_against_a_collective(me):
    with within(1), fails("rank 0 has barrier", "rank 1 has all_reduce"):
        dist.all_reduce(me.full(10, 1)) if me.rank else dist.barrier()


@cpu_only
@on_ranks(3)
def test_options_that_differ(me):
    differences = {
        "max_ctas": 4,
        "stages": 3,
        "chunk_bytes": 8192,
        "reduction": "tma",
        "path": "staged",
        "staging_bytes": 1 << 21,
    }
    for name, value in differences.items():
        me.meet()
        with within(1), fails(name, "rank 2", str(value)):
            me.group(**({name: value} if me.rank == 2 else {}))
    check(me, SMALL)


@on_ranks(2)
def test_the_error_is_logged_sticks_and_recalls_the_last_calls(me):
    other = me.group()
    me.warm_up()
    with fails("rank 1 has all_reduce of 11 ") as raised:
        dist.all_reduce(me.full(10 + me.rank, 1))
        settle(me)
    assert "all_reduce of 77 float32" in str(raised.value)
    assert "rank 1 has all_reduce of 11 " in me.output()
    assert f"all_reduce of {10 + me.rank} " in tccl.stats()["history"][-1]
    untouched = me.full(10, 1)
    for attempt in (tccl.check, dist.barrier, lambda: dist.all_reduce(untouched)):
        with within(1), fails("rank 1 has all_reduce of 11 "):
            attempt()
    check(me, LARGE, other)


@on_ranks(2)
def test_a_blocking_wait_raises(me):
    me.warm_up()
    work = dist.all_reduce(me.full(10 + me.rank, 1), async_op=True)
    with within(1), fails("rank 0 has", "rank 1 has"):
        work.wait(timedelta(seconds=10))


@cpu_only
@on_ranks(2)
def test_host_calls_queued_behind_a_failed_one_are_poisoned(me):
    cases = [Case(form, 100, async_op=True) for form in ("all_reduce", "all_gather")]
    queued = [Call(me, case) for case in cases]
    works = []
    if me.rank == 0:
        works = [dist.all_reduce(me.full(10, 1), async_op=True), *map(Call.launch, queued)]
    me.meet()
    if me.rank == 1:
        works = [dist.all_reduce(me.full(11, 1), async_op=True)]
    for work in works:
        with fails("rank 1 has all_reduce of 11 "):
            work.wait()
    assert me.rank == 1 or all(map(is_poisoned, queued))


@cuda_only
@on_ranks(2)
def test_calls_queued_behind_a_failed_one_end_too(me):
    me.warm_up()
    odd = me.full(10 + me.rank, 1)
    queued = [Call(me, case) for case in (SMALL, LARGE) * 5]
    me.sync()
    me.meet()
    occupy_stream(0.2)
    dist.all_reduce(odd)
    for call in queued:
        call.run()
    with within(1.2), fails("rank 1 has all_reduce of 11 "):
        settle(me)
    for call in queued:
        assert is_poisoned(call)


@cuda_only
@pytest.mark.parametrize("order", [1, -1])
@on_ranks(2)
def test_replays_and_eager_calls_on_separate_streams_keep_the_order_of_their_launches(me, order):
    trials = [Trial(me, case, "replayed") for case in (SMALL, LARGE)][::order]
    trials += [Trial(me, SMALL, "eager"), Trial(me, LARGE, "replayed")]
    me.meet()
    for trial in trials:
        with torch.cuda.stream(torch.cuda.Stream()):
            occupy_stream(0.1 * (me.rank == 0 and trial is trials[0]))
            trial.start()
    settle(me)
    for trial in trials:
        trial.verify()
