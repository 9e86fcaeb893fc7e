"""Options: where they come from, and what a bad one says."""

import copy
import os

import pytest
import torch.distributed as dist

import tccl
from harness import Case, check, cpu_only, on_ranks

BAD_SETTINGS = [
    ("max_ctas", 0, "1.*128"),
    ("max_ctas", 129, "1.*128"),
    ("max_ctas", "many", "1.*128"),
    ("max_ctas", "8x", "1.*128"),
    ("min_ctas", -1, "1.*128"),
    ("stages", 1, "2.*16"),
    ("stages", 17, "2.*16"),
    ("stages", 2**70, "2.*16"),
    ("chunk_bytes", 512, "1024.*65536"),
    ("chunk_bytes", 1025, "256"),
    ("staging_bytes", 1000, "1048576"),
    ("reduction", "fast", "ordered.*tma"),
    ("path", "ring", "auto.*one_shot.*two_shot.*direct.*staged"),
    ("gate", "sometimes", "auto.*always.*never"),
    ("fallback", "nccl", "auto.*error"),
    ("high_priority", 2, "0.*1"),
]
ERRORS = (ValueError, dist.DistBackendError)


@pytest.mark.parametrize(("name", "value", "allowed"), BAD_SETTINGS)
def test_a_bad_value_names_the_option_and_its_range(name, value, allowed):
    with pytest.raises(ValueError, match=allowed) as raised:
        tccl.Options(**{name: value})
    assert name in str(raised.value)


def test_an_unknown_option_is_named():
    with pytest.raises((ValueError, TypeError), match="max_ctaz"):
        tccl.Options(max_ctaz=4)


@cpu_only
@on_ranks(2, init=False)
def test_a_bad_variable_names_itself_and_its_range(me):
    for name, value, allowed in BAD_SETTINGS:
        variable = f"TCCL_{name.upper()}"
        os.environ[variable] = str(value)
        with pytest.raises(ERRORS, match=allowed) as raised:
            me.init()
        assert variable in str(raised.value)
        del os.environ[variable]
    me.init()
    check(me, Case("all_reduce", 10))


@cpu_only
@on_ranks(2)
def test_stages_that_do_not_fit_in_shared_memory(me):
    with pytest.raises(ERRORS, match=r"stages.*chunk_bytes.*225280"):
        me.group(stages=16, chunk_bytes=65536)
    check(me, Case("all_reduce", 10))


@on_ranks(2, init=False)
def test_pg_options_win_over_variables(me):
    os.environ["TCCL_PATH"] = "staged"
    me.init()
    check(me, Case("all_reduce", 10), path="staged")
    options = copy.deepcopy(tccl.Options(path="one_shot"))
    check(me, Case("all_reduce", 10), dist.new_group(pg_options=options), "one_shot")


@on_ranks(2, init=False)
def test_the_default_group_takes_pg_options(me):
    me.init(pg_options=tccl.Options(path="staged", max_ctas=2))
    check(me, Case("all_reduce", 10), path="staged")


@on_ranks(2)
def test_ranks_may_differ_in_their_own_options(me):
    group = me.group(share_limit_mib=1000 + me.rank, exit_after_s=me.rank, high_priority=me.rank)
    check(me, Case("all_reduce", 100_000, async_op=True), group)
