"""Inputs that users have reported other libraries to get wrong."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import GIB, Call, Case, check, counting, cpu_only, each_path, on_ranks, until_unstaged
from harness.forms import every_variant


@each_path
@on_ranks(8)
def test_bfloat16_sum_keeps_its_small_terms(me, path):
    group = me.group(path=path)
    tensor = me.full(4096, 0, torch.bfloat16)

    def step():
        for holder in range(8):
            dist.all_reduce(tensor.fill_(256 if me.rank == holder else 1), group=group)
            assert tensor.float().unique().tolist() == [264]

    if path == "direct":
        until_unstaged(me, group, step)
    with counting(me, group) as taken:
        step()
    assert taken.calls == {path: 8}


@cpu_only
@pytest.mark.parametrize("path", ["one_shot", "staged"])
@on_ranks(2)
def test_subnormals_survive_a_caller_that_flushes_them(me, path):
    group = me.group(path=path)
    bits = me.full(1000, 3, torch.int32)
    torch.set_flush_denormal(me.rank == 0)
    try:
        dist.all_reduce(bits.view(torch.float32), group=group)
        assert (torch.tensor(1e-30) * 1e-10 == 0) == (me.rank == 0)
    finally:
        torch.set_flush_denormal(False)
    assert bits.unique().tolist() == [6]


@on_ranks(3)
def test_odd_count_is_right_to_its_last_element(me):
    for path in ("staged", "direct")[: 1 + me.cuda]:
        check(me, Case("all_reduce", 10_556_587), me.group(path=path), path)


@each_path
@on_ranks(4)
def test_ten_thousand_calls_back_to_back(me, path):
    group = me.group(path=path)
    batch, count = 500, 1031
    tensors = torch.empty(batch, count, device=me.device)
    ramp = torch.arange(batch * count, device=me.device).view(batch, count)
    if path == "direct":
        until_unstaged(me, group, lambda: dist.all_reduce(tensors, group=group))
    with counting(me, group) as taken:
        for first in range(0, 10_000, batch):
            tensors.copy_((ramp + first) * (me.rank + 1))
            for tensor in tensors:
                dist.all_reduce(tensor, group=group)
            assert torch.equal(tensors, (ramp + first).float() * 10), f"in calls from {first}"
    assert taken.calls == {path: 10_000}


@each_path
@pytest.mark.parametrize("wrap", [2**30, 2**31, 2**32], ids=["2^30", "2^31", "2^32"])
@on_ranks(3)
def test_calls_across_a_wrap_of_the_wire_tags(me, path, wrap):
    with mock.patch.dict(os.environ, TCCL_TEST_FIRST_EPOCH=str(wrap - 24)):
        group = me.group(path=path)
    for seed, case in enumerate(every_variant(5000) + every_variant(7) + every_variant(9001)):
        check(me, case, group, path, seed)


@on_ranks(2)
def test_no_value_of_the_data_is_taken_for_a_flag(me):
    """Sends the group's own tags as data, with the patterns that other libraries reserve."""
    group = me.group(path="one_shot")
    words = torch.tensor([*range(64), -1, -(2**31), 2**31 - 1], dtype=torch.int32, device=me.device)
    gathered = me.full(2 * len(words) * 2, 7, torch.int32)
    for shift in range(40):
        mine = words.roll(shift).repeat_interleave(2)
        dist.all_gather_into_tensor(gathered, mine, group=group)
        assert torch.equal(gathered, mine.repeat(2))


@each_path
@on_ranks(3)
def test_a_root_cannot_lap_its_receivers(me, path):
    group = me.group(path=path)
    calls = [Call(me, Case("broadcast", 2000), group, seed) for seed in range(100)]
    for call in calls:
        call.run()
    for call in calls:
        call.verify()


PERIOD = 1_000_003  # A prime, so that an index cut to 31 or 32 bits lands on other data.


def pieces(tensor):
    return tensor.split(PERIOD * 64)


def fill_periodic(tensor, period):
    tile = period.repeat(64)
    for piece in pieces(tensor):
        piece.copy_(tile[: len(piece)])


def is_periodic(tensor, period):
    tile = period.repeat(64)
    return all(torch.equal(piece, tile[: len(piece)]) for piece in pieces(tensor))


@on_ranks(2, timeout_s=180)
def test_more_than_2_to_the_31_elements(me):
    block = 1080 * PERIOD
    assert 2 * block > 2**31
    generator = torch.Generator().manual_seed(0)
    periods = torch.randint(256, (2, PERIOD), dtype=torch.uint8, generator=generator).to(me.device)
    total = periods[0] + periods[1]
    whole = torch.empty(2 * block, dtype=torch.uint8, device=me.device)
    blocks = whole.split(block)

    def step():
        fill_periodic(whole, periods[me.rank])
        dist.all_reduce(whole, group=group)
        assert is_periodic(whole, total), "all_reduce"
        fill_periodic(whole, periods[me.rank])
        dist.reduce_scatter_tensor(blocks[me.rank], whole, group=group)
        assert is_periodic(blocks[me.rank], total), "reduce_scatter_tensor"
        dist.all_gather_into_tensor(whole, blocks[me.rank].add_(me.rank), group=group)
        assert is_periodic(blocks[0], total), "all_gather_into_tensor"
        assert is_periodic(blocks[1], total + 1), "all_gather_into_tensor"

    group = me.group(path="staged", timeout_s=60)
    step()
    if me.cuda:
        group = me.group(path="direct", share_limit_mib=16 * GIB >> 20)
        assert until_unstaged(me, group, step).calls == {"direct": 3}
        whole = blocks = None
        torch.cuda.empty_cache()
