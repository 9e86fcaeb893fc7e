"""Choose how to overlap, by simulating the GEMM's waves against the collective's curve.

It times nothing and reads only what all ranks share, so they choose alike.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tccl.extension import _C
from tccl.overlap.curves import Curve, estimated, measured
from tccl.overlap.rates import Gpu
from tccl.overlap.tiling import TILE_COLUMNS, TILE_ROWS, Product, Schedule, divide_up

_ELEMENT_BYTES = 2
# The next four are fitted to ranks that share an H100. None of them is a rate.
_OWN_OVER_CUBLAS = 0.93
# A GEMM loads `b` anew for each window. That adds this share over the square of the window's bands.
_RELOADING = 1.2
# A GEMM draws so much power that the clock drops, and the collective's SMs slow down with it.
_BESIDE_A_GEMM = 1.3
# The counters' reset, a second stream, and Triton's launch.
_OVERLAP_US = 60
# Other counts end each window on a narrow stripe of tiles.
_BAND_COUNTS = tuple(1 << shift for shift in range(18))


@dataclass(frozen=True)
class Machine:
    """What each rank of a group has for one collective. Ranks on one GPU share out its SMs."""

    sms: int
    curves: tuple[Curve, ...]
    cublas_flop_per_sm_us: float


def machine_for(
    collective: str,
    ranks: int,
    budget: int,
    sms: int,
    shared_gpu: bool,
    gpu: Gpu,
    tuning: Iterable[tuple[str, int, int, float]] = (),
) -> Machine:
    """`tuning` has the (collective, CTAs, bytes, time) of direct calls."""
    rows = (row[1:] for row in tuning if row[0] == collective)
    curves = measured(rows, budget) or estimated(collective, ranks, gpu, shared_gpu, budget)
    return Machine(sms, curves, gpu.cublas_flop_per_sm_us)


def candidates(product: Product, machine: Machine) -> Iterator[tuple[Schedule, Curve]]:
    for curve in machine.curves:
        for bands in _BAND_COUNTS:
            if 2 * curve.ctas <= machine.sms and 2 <= product.windows(bands) <= _C.MAX_WINDOWS:
                yield Schedule(curve.ctas, bands), curve


def _bytes(product: Product, block_rows: int) -> int:
    return product.ranks * block_rows * product.moved_row_count * _ELEMENT_BYTES


def in_turn_us(product: Product, machine: Machine) -> float:
    flop = 2 * product.rows * product.columns * product.depth
    size = _bytes(product, product.block_rows)
    collective_us = min(curve.time_us(size) for curve in machine.curves)
    return flop / (machine.sms * machine.cublas_flop_per_sm_us) + collective_us


def overlapped_us(product: Product, machine: Machine, schedule: Schedule, curve: Curve) -> float:
    sms = machine.sms - schedule.ctas
    flop_per_sm_us = _OWN_OVER_CUBLAS * machine.cublas_flop_per_sm_us
    wave_us = 2 * TILE_ROWS * TILE_COLUMNS * product.depth / flop_per_sm_us
    wave_us *= 1 + _RELOADING / (product.ranks * schedule.bands) ** 2
    tiles, window_tiles = product.tiles(product.bands), product.tiles(schedule.bands)
    window_rows = schedule.bands * TILE_ROWS
    *_, last = range(0, product.block_rows, window_rows)
    windows_us = [curve.time_us(_bytes(product, window_rows))] * (last // window_rows)
    windows_us.append(curve.time_us(_bytes(product, product.block_rows - last)))

    moved_us = end_us = 0.0
    for window, alone_us in enumerate(windows_us):
        window_us = alone_us * _BESIDE_A_GEMM
        if product.collective == "all_gather":
            moved_us += window_us
            waves_left = divide_up(tiles - window * window_tiles, sms)
            end_us = max(end_us, moved_us + waves_left * wave_us)
        else:
            waves_done = divide_up(min((window + 1) * window_tiles, tiles), sms)
            end_us = max(end_us, waves_done * wave_us) + window_us
    return end_us + _OVERLAP_US


@functools.lru_cache(maxsize=4096)
def choose(product: Product, machine: Machine) -> Schedule | None:
    """None where the two steps are faster in turn."""
    times = {
        schedule: overlapped_us(product, machine, schedule, curve)
        for schedule, curve in candidates(product, machine)
    }
    best = min(times, key=times.__getitem__, default=None)
    return best if best and times[best] < in_turn_us(product, machine) else None
