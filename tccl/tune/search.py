"""The ranks' side of `tccl tune`: time configurations of each call, all on one group."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

import tccl
from tccl.api import backend_of
from tccl.bench.arms import Setup, TorchArm
from tccl.bench.collectives import COLLECTIVES, Seat
from tccl.bench.results import Result
from tccl.bench.sweep import Sweep, Trial, heap_bytes
from tccl.bench.timing import interleave, join
from tccl.bench.workload import Shape, shape_of_size
from tccl.launch import Rank
from tccl.plan.steps import Query, plan_rank
from tccl.tune import places
from tccl.tune.rows import RINGLESS_ROUTES, Configuration, Row

# (stages, chunk_bytes), beside the options' default. The first is the paper's.
_RINGS = ((16, 8 << 10), (12, 16 << 10), (3, 64 << 10))
_TIMEOUT_S = 60
_RING_CTAS = 4  # Rings are compared on few CTAs, where one SM's speed sets the time.
_LEAST_CTA_BYTES = 4 << 10
_BULK_ALIGNMENT = 16
_OVERRIDING_OPTIONS = ("path", "reduction", "min_ctas", "stages", "chunk_bytes")
# Each with its name among the counters.
ROUTES = {"one_shot": "one_shot", "two_shot": "two_shot", "direct": "direct", "tma": "tma_reduce"}


@dataclass(frozen=True)
class Search:
    shapes: tuple[Shape, ...]
    ctas: tuple[int, ...]
    rounds: int


@dataclass(frozen=True)
class Hardware:
    """The first message: what the library calls this machine."""

    name: str


@dataclass(frozen=True)
class Measured:
    """One for each shape. `missed` says which configurations did not run as they were asked to."""

    rows: list[Row]
    missed: list[str]


def shapes_for(collectives: Iterable[str], sizes: Iterable[int], ranks: int) -> tuple[Shape, ...]:
    """Blocks are multiples of 16 bytes, or the threads would be timed in TMA's place."""
    shapes = []
    for name in collectives:
        for size in sizes:
            shape = shape_of_size(name, size, ranks, "bfloat16", COLLECTIVES[name].has_in_place)
            spare = shape.count % (_BULK_ALIGNMENT // shape.itemsize)
            shapes.append(replace(shape, count=shape.count - spare))
    return tuple(shape for shape in dict.fromkeys(shapes) if shape.count)


def _planned(shape: Shape, ranks: int, route: str, ctas: int) -> Configuration | None:
    """What the planner makes of that wish; None if the call cannot take the route."""
    query = Query(shape.collective, ranks, shape.count * shape.itemsize, route=route, ctas=ctas)
    try:
        chosen = plan_rank(query, 0).configuration
    except ValueError:
        return None
    return Configuration(route, chosen.ctas) if route in RINGLESS_ROUTES else chosen


def candidates(shape: Shape, ranks: int, ctas: Iterable[int], route: str) -> list[Configuration]:
    """On the default ring, by CTAs."""
    most = max(min(ctas), shape.bytes(ranks) // _LEAST_CTA_BYTES)
    counts = [count for count in sorted(ctas) if count <= most or route in RINGLESS_ROUTES]
    planned = (_planned(shape, ranks, route, count) for count in counts)
    return [found for found in dict.fromkeys(planned) if found and found.route == route]


class _Tuner:
    def __init__(self, rank: Rank, search: Search) -> None:
        self._search, self._seat = search, Seat(rank.index, rank.count)
        self._on_gpu = rank.device.type == "cuda"
        size = max(heap_bytes(shape, rank.count, rank.device.type) for shape in search.shapes)
        heap = torch.empty(size, dtype=torch.uint8, device=rank.device)
        setup = Setup(rank.device, heap, max(search.ctas), _TIMEOUT_S, "")
        self._arm = TorchArm(setup, "tccl", share_limit_mib=2 * (size >> 20))
        self._arm.connect()
        [self.group] = self._arm.tccl_groups
        self._pin = backend_of(self.group).pin

    def measure(self, shape: Shape) -> Measured:
        rows, missed = [], []
        for configuration, result in self._results(shape):
            if result.wrong:
                raise RuntimeError(f"{result.wrong} wrong elements in {shape} with {configuration}")
            # CPU tensors of different processes always take their bulk calls staged.
            bulk_on_cpu = not self._on_gpu and configuration.route == "direct"
            if result.path == ("staged" if bulk_on_cpu else ROUTES[configuration.route]):
                call = result.collective, result.ranks, result.bytes
                rows.append(Row(*call, configuration, round(result.time_us, 3)))
            else:
                missed.append(
                    f"{configuration.route} at {result.bytes} B, which went {result.path}"
                )
        return Measured(rows, list(dict.fromkeys(missed)))

    def _results(self, shape: Shape) -> Iterator[tuple[Configuration, Result]]:
        """Every rank gets the same times, and so goes on with the same ring."""
        ranks = self._seat.ranks
        for route in ROUTES if self._on_gpu else ("one_shot", "direct"):
            ladder = candidates(shape, ranks, self._search.ctas, route)
            if ladder and self._on_gpu and route not in RINGLESS_ROUTES:
                probe = min(ladder, key=lambda rung: abs(rung.ctas - _RING_CTAS))
                rings = dict.fromkeys([probe, *(Configuration(*probe[:2], *r) for r in _RINGS)])
                by_ring = self._compare(shape, rings)
                yield from by_ring.items()
                best = min(by_ring, key=lambda ring: by_ring[ring].time_us)
                ladder = [best._replace(ctas=rung.ctas) for rung in ladder if rung != probe]
            yield from self._compare(shape, ladder).items()

    def _compare(
        self, shape: Shape, configurations: Iterable[Configuration]
    ) -> dict[Configuration, Result]:
        rivals = {str(configuration): configuration for configuration in configurations}
        trials = {name: self._prepare(shape, rival) for name, rival in rivals.items()}

        def sample_us(name: str) -> float:
            self._pin(rivals[name])  # A graph keeps its capture's pin, but eager calls need it.
            return trials[name].sample_us()

        samplers = {name: partial(sample_us, name) for name in rivals}
        results = {}
        for name, samples in interleave(samplers, self._search.rounds).items():
            self._pin(rivals[name])
            results[rivals[name]] = trials[name].result(samples)
        return results

    def _prepare(self, shape: Shape, configuration: Configuration) -> Trial:
        if configuration.route == "tma" and self._seat.ranks > 2:  # where it is exact
            shape = replace(shape, dtype="int32", count=shape.count // 2)
        sweep = Sweep((), (), "graph" if self._on_gpu else "eager")
        trial = Trial("tccl", self._arm, shape, sweep, self._seat)
        self._pin(configuration)
        trial.first_call()
        trial.warm_up()
        return trial


def run_search(rank: Rank, search: Search) -> None:
    """Rank 0 sends the Hardware, and then what it has Measured."""
    for name in _OVERRIDING_OPTIONS:
        os.environ.pop(f"TCCL_{name.upper()}", None)
    os.environ[places.VARIABLE] = "off"
    join(rank, 2 * _TIMEOUT_S)
    report = rank.send if rank.index == 0 else lambda message: None
    tuner = _Tuner(rank, search)
    report(Hardware(tccl.stats(tuner.group)["tuning"][rank.device.type]["hardware"]))
    for shape in search.shapes:
        report(tuner.measure(shape))
