"""Every collective, type, operator, count and layout gives the oracle's bits on every path."""

import torch
import torch.distributed as dist

from harness import KIB, Case, check, check_all, each_path, on_ranks
from harness.forms import FORMS, MOVING, every_variant
from harness.values import ARITHMETIC, DTYPES, FLOATS, REDUCTIONS, SIGNED, UNSIGNED

ONE_SHOT_BYTES = 256 * KIB


def fitting(path, cases):
    if path != "one_shot":
        return cases
    return [case for case in cases if case.count * case.dtype.itemsize <= ONE_SHOT_BYTES]


@each_path
@on_ranks(2, 3, 4, 8)
def test_every_type_and_operator(me, path):
    forms = {"all_reduce": 2085, "reduce_scatter_tensor": 528}
    cases = [Case(form, count, *pair) for pair in REDUCTIONS for form, count in forms.items()]
    check_all(me, cases, path)


@each_path
@on_ranks(3)
def test_rooted_and_list_reductions_take_every_type_and_operator(me, path):
    cases = [
        Case(form, 517, dtype, op, root=index)
        for index, (dtype, op) in enumerate(REDUCTIONS)
        for form in ("reduce", "reduce_scatter")
    ]
    check_all(me, cases, path)


@each_path
@on_ranks(1, 2, 3)
def test_special_values(me, path):
    cases = [
        Case("all_reduce", 6007, dtype, op, values="special", skew=skew)
        for dtype in FLOATS + SIGNED + UNSIGNED
        for op in ARITHMETIC
        for skew in (0, 1)
    ]
    check_all(me, cases, path)


@each_path
@on_ranks(3)
def test_every_type_can_be_moved(me, path):
    check_all(me, [Case(form, 301, dtype, root=1) for dtype in DTYPES for form in MOVING], path)


@each_path
@on_ranks(1, 2, 3, 4, 8)
def test_every_count(me, path):
    counts = [0, 1, me.size - 1, 9, 1023, 16384, 65536, 70001 if me.size == 8 else 200_003]
    cases = [
        case
        for index, count in enumerate(counts)
        for case in every_variant(count, dtype=torch.bfloat16, root=index)
    ]
    check_all(me, fitting(path, cases), path)


@each_path
@on_ranks(2, 3)
def test_counts_around_the_sizes_of_words_and_chunks(me, path):
    counts = [edge + step for edge in (4, 16, 256, 32 * KIB, ONE_SHOT_BYTES) for step in (-1, 0, 1)]
    forms = ("all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor")
    cases = [Case(form, count, torch.uint8) for count in counts for form in forms]
    check_all(me, fitting(path, cases), path)


@each_path
@on_ranks(2, 3, 4, 8)
def test_storage_offsets_that_differ_by_rank(me, path):
    layouts = [
        (torch.uint8, 1, 5003),
        (torch.bfloat16, 1, 40_001),
        (torch.float32, 4, 20_001),  # a multiple of 16 bytes, but not of a chunk
        (torch.float64, 1, 3),
    ]
    cases = [
        case
        for dtype, skew, count in layouts
        for case in every_variant(count, dtype=dtype, skew=skew, root=1)
    ]
    check_all(me, cases, path)


@each_path
@on_ranks(2, 4)
def test_async_op(me, path):
    check_all(me, every_variant(10_007, async_op=True, root=1), path)


@each_path
@on_ranks(4)
def test_every_root(me, path):
    forms = ("broadcast", "reduce", "gather", "scatter")
    check_all(me, [Case(form, 9001, root=root) for form in forms for root in range(4)], path)


@on_ranks(2, 3, 4)
def test_large_calls_on_the_default_path(me):
    count = 4_000_037 if me.cuda else 700_001
    for seed, case in enumerate(every_variant(count, root=1)):
        check(me, case, path="direct" if me.cuda else "staged", seed=seed)


@on_ranks(16, reuse=False, timeout_s=120)
def test_sixteen_ranks(me):
    for path in ("one_shot", "staged", "direct")[: 2 + me.cuda]:
        cases = [Case(form, 3001, root=15) for form in FORMS]
        check_all(me, cases, path, max_ctas=8)  # 16 ranks on one GPU must fit its SMs.
    check_all(me, [Case("all_reduce", 30_001)], "two_shot", max_ctas=8)


@on_ranks(2, 3)
def test_min_and_max_pass_a_nan_on_and_an_integer_average_does_not_wrap(me):
    for count in (4, 300_000):
        for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
            tensor = me.full(count, 1)
            tensor[me.rank] = torch.nan
            dist.all_reduce(tensor, op)
            assert tensor.isnan().nonzero().flatten().tolist() == list(range(me.size))
        for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64):
            info = torch.iinfo(dtype)
            for end, inwards in ((info.max, -1), (info.min, 1)):
                tensor = me.full(count, end + inwards * (me.rank == 0), dtype)
                dist.all_reduce(tensor, dist.ReduceOp.AVG)
                assert tensor.unique().tolist() == [end + inwards if end else 0]
