"""Groups follow the tuning files that fit them, and say why they follow no other."""

import os

import pytest
import torch
import torch.distributed as dist

import tccl
from harness import KIB, MIB, Call, Case, check, counting, cpu_only, cuda_only, on_ranks
from harness.counters import until_unstaged
from harness.forms import every_variant
from tccl.tools.harness.timing import capture, widest_grid
from tuning.samples import document, row

SMALL = Case("all_reduce", KIB // 4)  # one-shot by default
BULK_WHEN_SMALL = [row(), row(route="one_shot", time_us=6)]


def tuning_of(me, group=None):
    me.warm_up(group)
    return tccl.stats(group)["tuning"][me.device.type]


def use(me, folder, *rows, **fields):
    """Each rank has a file of its own, as on machines without a shared folder."""
    path = folder / f"{me.rank}.json"
    path.write_text(document(*rows, **{"hardware": tuning_of(me)["hardware"]} | fields))
    os.environ["TCCL_TUNING"] = str(path)
    return str(path)


def goes_one_shot(me, case, group):
    with counting(me, group) as taken:
        check(me, case, group)
    return taken.calls == {"one_shot": 1}


@on_ranks(2)
def test_a_file_changes_the_route_and_options_win(me, tmp_path):
    larger = Case("all_reduce", 16 * KIB)
    at_larger = [row(bytes=64 * KIB, time_us=9), row(bytes=64 * KIB, route="one_shot")]
    path = use(me, tmp_path, *BULK_WHEN_SMALL, *at_larger)
    group = me.group()
    assert (tuning_of(me, group)["file"], tuning_of(me, group)["refusal"]) == (path, None)
    assert not goes_one_shot(me, SMALL, group)
    assert goes_one_shot(me, larger, group)
    assert goes_one_shot(me, Case("broadcast", KIB // 4), group)
    assert goes_one_shot(me, SMALL, None)
    assert goes_one_shot(me, SMALL, me.group(path="one_shot"))
    assert not goes_one_shot(me, larger, me.group(path="staged"))


@cpu_only
@on_ranks(3)
def test_each_group_takes_the_rows_for_its_ranks(me, tmp_path):
    path = use(me, tmp_path, *BULK_WHEN_SMALL)
    whole, pair = me.group(), me.group([0, 1])
    assert tuning_of(me, whole)["refusal"] == f"{path} has nothing for 3 ranks"
    assert goes_one_shot(me, SMALL, whole)
    if me.rank < 2:
        assert not goes_one_shot(me, SMALL, pair)


@on_ranks(2, reuse=False)
def test_a_file_for_other_hardware(me, tmp_path):
    path = use(me, tmp_path, *BULK_WHEN_SMALL, hardware="NVIDIA B9")
    group = me.group()
    tuning = tuning_of(me, group)
    refusal = f'{path} is for "NVIDIA B9", and this is "{tuning["hardware"]}"'
    assert (tuning["file"], tuning["refusal"]) == (None, refusal)
    assert (refusal in me.output()) == (me.cuda and me.rank == 0)
    assert goes_one_shot(me, SMALL, group)
    if me.cuda:
        sharing = ", ranks share a GPU" if torch.cuda.device_count() == 1 else ""
        assert tuning["hardware"] == torch.cuda.get_device_name() + sharing


@pytest.mark.parametrize("fault", ["another", "newer"])
@on_ranks(2, reuse=False)
def test_ranks_whose_files_differ_all_use_the_defaults(me, tmp_path, fault):
    rows = [row(time_us=7)] if (me.rank, fault) == (1, "another") else BULK_WHEN_SMALL
    use(me, tmp_path, *rows, version=2 if (me.rank, fault) == (1, "newer") else 1)
    for group in (me.group(), me.group()):
        assert tuning_of(me, group)["file"] is None
        assert goes_one_shot(me, SMALL, group)
    said = "using the built-in defaults, since the tuning of rank 1 is not that of rank 0"
    assert me.output().count(said) == (me.rank == 0)
    assert me.output().count("format is version 2") == (me.rank == 1 and fault == "newer")


@on_ranks(3)
def test_no_tuning_changes_a_result(me, tmp_path):
    names = ("all_reduce", "reduce", "broadcast", "scatter", "gather", "all_to_all")
    names += ("reduce_scatter", "all_gather")
    odd = {"ranks": 3, "bytes": 64 * KIB, "ctas": 5 if me.cuda else 1, "chunk_bytes": 1280}
    for route in ("one_shot", "two_shot", "direct", "tma"):
        use(me, tmp_path, *(row(collective=name, route=route, **odd) for name in names))
        group = me.group()
        assert tuning_of(me, group)["file"]
        for case in every_variant(10_004, root=1) + every_variant(10_004, dtype=torch.int32):
            check(me, case, group)


@cuda_only
@on_ranks(2, 3)
def test_a_file_sets_the_grid_and_picks_tma_only_where_it_is_exact(me, tmp_path):
    call = {"ranks": me.size, "bytes": 3 * MIB, "stages": 16, "chunk_bytes": 8192}
    use(me, tmp_path, row(ctas=5, **call), row(route="tma", ctas=6, time_us=1, **call))
    group = me.group()
    for dtype in (torch.float32, torch.bfloat16, torch.int32):
        exact = dtype == torch.int32 or (dtype == torch.bfloat16 and me.size == 2)
        made = Call(me, Case("all_reduce", 3 * MIB // dtype.itemsize, dtype), group)
        until_unstaged(me, group, made.run)
        made.fill(seed=1)
        with counting(me, group) as taken:
            made.run()
        made.verify()
        assert taken.calls == {"tma_reduce" if exact else "direct": 1}
        with torch.cuda.stream(torch.cuda.Stream()):
            assert widest_grid(capture([made.run])) == (6 if exact else 5)
    dist.destroy_process_group(group)
