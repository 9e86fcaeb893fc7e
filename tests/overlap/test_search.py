"""The choice of windows and CTAs."""

import random

import pytest

from tccl.extension import _C
from tccl.overlap import curves, search
from tccl.overlap.curves import Curve
from tccl.overlap.pipelines import COLLECTIVES
from tccl.overlap.rates import Gpu
from tccl.overlap.search import Machine
from tccl.overlap.tiling import Product, Schedule

H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 1980, 3352, 18)
H800 = Gpu("NVIDIA H800", 90, 1980, 3352, 8)
H20 = Gpu("NVIDIA H20", 90, 1980, 4023, 18)
H200 = Gpu("NVIDIA H200", 90, 1980, 4814, 18)
B200 = Gpu("NVIDIA B200", 100, 1965, 7672, 18)


def machine(collective="all_reduce", ranks=2, sms=132, budget=16, shared_gpu=False, gpu=H100):
    return search.machine_for(collective, ranks, budget, sms, shared_gpu, gpu)


@pytest.mark.parametrize(
    ("gpu", "sms", "tflop_s", "link_gb_s"),
    [
        (H100, 132, 752, 370),
        (H200, 132, 752, 370),
        (H800, 132, 752, 164),
        (H20, 78, 111, 370),
        (B200, 148, 1675, 740),
    ],
)
def test_the_model_takes_its_rates_from_the_gpu(gpu, sms, tflop_s, link_gb_s):
    own, size = machine("all_gather", 8, sms, budget=64, gpu=gpu), 1 << 28
    assert sms * own.cublas_flop_per_sm_us / 1e6 == pytest.approx(tflop_s, rel=0.01)
    fastest_us = min(curve.time_us(size) for curve in own.curves)
    assert size * 7 / 8 / fastest_us / 1e3 == pytest.approx(link_gb_s, rel=0.03)


def test_slow_tensor_cores_leave_less_to_gain_than_the_sms_are_worth():
    product = Product("all_reduce", 8, 1024, 8192, 16384)
    assert search.choose(product, machine(ranks=8, gpu=H800))
    assert not search.choose(product, machine(ranks=8, sms=78, gpu=H20))


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_large_product_overlaps_and_a_decode_step_does_not(collective):
    assert search.choose(Product(collective, 4, 8192, 4096, 4096), machine(collective, 4))
    assert not search.choose(Product(collective, 4, 8, 4096, 4096), machine(collective, 4))


def test_a_collective_that_costs_almost_nothing_runs_in_turn():
    assert not search.choose(Product("all_reduce", 2, 8192, 256, 65536), machine())


@pytest.mark.parametrize(
    ("ranks", "budget", "rows", "depth", "overlaps"),
    [(2, 4, 8192, 8192, True), (4, 4, 49152, 2048, True), (4, 16, 49152, 2048, False)],
)
def test_close_choices_agree_with_ranks_on_an_h100(ranks, budget, rows, depth, overlaps):
    product = Product("all_reduce", ranks, rows // ranks, 8192, depth)
    shared = machine("all_reduce", ranks, 132 // ranks, budget, shared_gpu=True)
    assert bool(search.choose(product, shared)) == overlaps


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(
    "shape", [("reduce_scatter", 49152, 8192, 1024), ("all_gather", 32768, 1024, 8192)]
)
def test_a_collective_that_weighs_overlaps_at_the_default_budget_over_nvlink(ranks, shape):
    collective, rows, *others = shape
    product = Product(collective, ranks, rows // ranks, *others)
    assert search.choose(product, machine(collective, ranks, gpu=H200))


@pytest.mark.parametrize(
    "shape", [("reduce_scatter", 2, 24576, 8192, 2048), ("all_gather", 2, 16384, 2048, 8192)]
)
def test_what_overlap_slowed_on_a_shared_h200_runs_in_turn(shape):
    shared = machine(shape[0], 2, 66, shared_gpu=True, gpu=H200)
    assert not search.choose(Product(*shape), shared)


@pytest.mark.parametrize(
    ("collective", "window_us", "waves", "windows"),
    [
        ("all_reduce", 1, 8, 1),  # Only the last window shows.
        ("all_reduce", 1000, 2, 4),  # Only the first window's waves show.
        ("all_gather", 1, 8, 1),
        ("all_gather", 1000, 2, 4),
    ],
)
def test_the_model_hides_the_shorter_step(collective, window_us, waves, windows):
    """Four windows of eight tiles each, on four SMs."""
    product, curve = Product(collective, 2, 1024, 512, 1024), Curve(1, (1 << 30,), (window_us,))
    modelled = search.overlapped_us(product, Machine(5, (curve,), 4e6), Schedule(1, 2), curve)
    wave_us = 2 * 128 * 256 * 1024 / (4e6 * search._OWN_OVER_CUBLAS)
    wave_us *= 1 + search._RELOADING / 4**2
    window_us *= search._BESIDE_A_GEMM
    assert modelled == pytest.approx(waves * wave_us + windows * window_us + search._OVERLAP_US)


def test_every_choice_is_one_that_the_engine_takes():
    dice, overlapped = random.Random(0), 0
    for _ in range(100):
        collective, ranks = dice.choice(COLLECTIVES), dice.randint(2, 16)
        sms, budget = dice.randint(1, 160), dice.randint(1, 32)
        product = Product(collective, ranks, *(int(2 ** dice.uniform(6, 17)) for _ in range(3)))
        if schedule := search.choose(product, machine(collective, ranks, sms, budget)):
            overlapped += 1
            assert 1 <= schedule.ctas <= min(budget, sms // 2)
            assert 2 <= product.windows(schedule.bands) <= _C.MAX_WINDOWS
    assert overlapped > 10


def test_windows_are_wide_enough_for_the_gemm():
    product = Product("all_reduce", 2, 4096, 8192, 8192)
    assert search.choose(product, machine(sms=66, budget=4)).bands > 1


def test_a_tuning_gives_each_cta_count_its_best_times():
    large = 1 << 26
    rows = [(4, large, 90.0), (4, 1024, 9.0), (4, large, 80.0), (2, 1024, 8.0), (32, large, 40.0)]
    [curve] = curves.measured(rows, budget=16)
    assert curve == Curve(4, (1024, large), (9.0, 80.0))
    assert [curve.time_us(size) for size in (1, large, 3 * large)] == [9, 80, 240]
