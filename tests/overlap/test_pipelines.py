"""The GEMM and the paced collective together."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tccl
from failure.helpers import fails, settle
from harness import capture, counting, cpu_only, cuda_only, each_engine, on_ranks, with_env, within
from ops.case import assert_same
from overlap.case import SMS, OverlapCase, each_collective, gemm_module
from tccl import overlap
from tccl.overlap import pipelines
from tccl.overlap.tiling import Product, Schedule
from tccl.tools.launch import ranks_per_gpu


@each_engine
@each_collective
@on_ranks(3)
def test_ragged_edges(me, collective):
    """No size fills its tiles, and the last window is short."""
    case = OverlapCase(me, Product(collective, me.size, 300, 40, 72), by_columns=me.rank == 1)
    with gemm_module(me) as gemm:
        result = case.run(Schedule(3, 2))
        assert_same(result, case.plainly(gemm))
    torch.testing.assert_close(result, case.run(None), rtol=0.01, atol=0.1)


@each_engine
@on_ranks(1)
def test_the_gemm_covers_several_stripes_of_bands(me):
    case = OverlapCase(me, Product("all_reduce", 1, 17 * 128 + 1, 264, 8))
    c = case.new(len(case.a), 264).fill_(torch.nan)
    with gemm_module(me) as gemm:
        gemm.multiply(case.product, case.a.random_(-3, 3), case.b.random_(-3, 3), c, SMS, 17)
    assert_same(c, case.a @ case.b)


@each_engine
@on_ranks(2)
def test_fewer_rows_than_blocks_hold_and_operands_that_tma_refuses(me):
    for collective in pipelines.COLLECTIVES:
        case = OverlapCase(me, Product(collective, me.size, 130, 8, 8))
        case.a = case.new(len(case.a) - 1, 11)[:, 1:9].random_(-3, 3)
        case.b = case.new(16, 16)[::2, ::2].random_(-3, 3)
        with gemm_module(me):
            assert_same(case.run(Schedule(1, 1)), case.run(None))


@cpu_only
@with_env(TRITON_INTERPRET="1")
@each_collective
@on_ranks(2)
def test_each_side_waits_for_the_other(me, collective):
    """The side that must wait gets a head start, on buffers full of NaN."""
    product, schedule = Product(collective, me.size, 300, 264, 64), Schedule(2, 2)
    case, counters = OverlapCase(me, product), torch.zeros(product.windows(2), dtype=torch.int64)

    def nans(rows, columns):
        return case.new(rows, columns).fill_(torch.nan)

    a, c = case.a, nans(product.rows, product.columns)
    if case.gathers:
        source, result = a, c
        target = a = nans(product.rows, product.depth)
    else:
        rows = product.rows if collective == "all_reduce" else product.block_rows
        source, target = c, (result := nans(rows, product.columns))
    with gemm_module(me) as gemm, ThreadPoolExecutor(1) as thread:
        expected = case.plainly(gemm)
        move = partial(pipelines.run_paced, product, schedule, case.group, target, source)
        if case.gathers:
            thread.submit(time.sleep, 0.3)
        moved = thread.submit(move, counters)
        gemm.multiply(product, a, case.b, c, SMS, schedule.bands, counters)
        moved.result()
    assert_same(result, expected)
    assert counters.tolist() == [product.tiles(2)] * 2


@cpu_only
@with_env(TRITON_INTERPRET="1")
@on_ranks(1)
def test_a_consumer_takes_no_tile_beyond_the_windows_that_have_come(me):
    """Each window's rows are NaN until just before its counter is full."""
    product = Product("all_gather", 1, 5 * 128, 8, 8)
    case, counters = OverlapCase(me, product), torch.zeros(5, dtype=torch.int64)
    a, c = case.new(case.a.shape).fill_(torch.nan), case.new(product.rows, product.columns)

    def deliver(*windows, pause_s=0):
        for window in windows:
            time.sleep(pause_s)
            a.chunk(5)[window].copy_(case.a.chunk(5)[window])
            counters[window] = product.tiles(1)

    with gemm_module(me) as gemm, ThreadPoolExecutor(1) as thread:
        expected = case.plainly(gemm)
        deliver(0, 1, 2)
        thread.submit(deliver, 3, 4, pause_s=0.5)
        gemm.multiply(product, a, case.b, c, 1, 1, counters)
    assert_same(c, expected)


@each_engine
@on_ranks(2)
def test_a_gather_in_a_graph_is_right_whichever_branch_runs_first(me):
    """A late gather is one that starts only when the GEMM's branch has ended."""
    case = OverlapCase(me, Product("all_gather", me.size, 300, 40, 72))
    run_paced, held_back = pipelines.run_paced, []

    @contextlib.contextmanager
    def in_turn(*_):
        yield torch.cuda.current_stream() if me.cuda else None
        for call in held_back:
            run_paced(*call)

    with (
        gemm_module(me) as gemm,
        mock.patch.object(pipelines, "_polls", return_value=3),
        mock.patch.object(pipelines, "fork", in_turn),
    ):
        case.check(gemm, partial(case.run, Schedule(1, 1)))
        with mock.patch.object(pipelines, "run_paced", lambda *call: held_back.append(call)):
            case.check(gemm, partial(case.run, Schedule(1, 1)))


@cuda_only
@each_collective
@pytest.mark.parametrize("mode", ["eager", "replayed"])
@on_ranks(2, 4)
def test_a_thousand_rounds_equal_the_steps_in_turn(me, collective, mode):
    product = Product(collective, me.size, 1100, 1032, 520)
    case = OverlapCase(me, product, torch.bfloat16, by_columns=me.size == 4)
    runs = [partial(case.run, Schedule(*pair)) for pair in ((2, 1), (4, 2), (8, 4))]
    with gemm_module(me) as gemm, counting(me) as taken:
        case.check(gemm, runs[0])
        if mode == "replayed":
            runs = list(map(replayer, runs))
        for run in itertools.islice(itertools.cycle(runs), 1000):
            case.check(gemm, run)
    assert taken.calls["direct"] > 500


def replayer(run):
    results = []
    graph = capture(lambda: results.append(run()))
    return lambda: graph.replay() or results[0]


@cuda_only
@each_collective
@on_ranks(2)
def test_a_missing_rank_ends_the_gemm_too(me, collective):
    group = me.group()
    case = OverlapCase(me, Product(collective, me.size, 1024, 1024, 512), group=group)
    before = case.run(Schedule(2, 1))
    me.sync()
    me.meet()
    if me.rank == 0:
        group.set_timeout(timedelta(seconds=1))
        result = case.run(Schedule(2, 1))
        with within(5), fails("rank 1"):
            settle(me)
        # A gather's own rows are its input, so their product stands.
        own_rows = case.product.block_rows if case.gathers else 0
        assert result[own_rows:].isnan().all()
        assert_same(result[:own_rows], before[:own_rows])
    me.meet()


@cuda_only
@on_ranks(2, 3)
def test_ranks_on_one_gpu_share_out_its_sms(me):
    sharers = ranks_per_gpu(me.size)
    sms = torch.cuda.get_device_properties(me.device).multi_processor_count
    assert pipelines.machines_of(dist.group.WORLD, me.device)["all_reduce"].sms == sms // sharers


@cuda_only
@pytest.mark.whole_gpu
@on_ranks(2)
def test_a_large_product_overlaps_by_itself(me):
    a, b = (torch.randint(-1, 2, (8192, 2048), device=me.device).bfloat16() for _ in range(2))
    product, group = Product("all_reduce", 2, 4096, 8192, 2048), me.group(max_ctas=4)
    dist.all_reduce(expected := a @ b.T, group=group)
    assert pipelines.schedule_for(product, a, group)
    torch.testing.assert_close(overlap.matmul_all_reduce(a, b.T, group), expected)
    assert "paced" in tccl.stats(group)["history"][-1]
