"""What follows from the measured times."""

import copy
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tccl.tools.bench.sweep.results import SweepResult, bus_factor
from tccl.tools.harness.results import Run

_OTHERS = ("nccl-symmetric-best", "vllm")
# Speed-ups are over the first of these that was measured. Eager users meet NCCL through torch.
_BASELINES = {
    "graph": ("nccl-best", "nccl", "nccl-torch", "nccl-tests", *_OTHERS),
    "eager": ("nccl-torch", "nccl-best", "nccl", "nccl-tests", "gloo", *_OTHERS),
}
# Bytes on the wire for each byte of data: these protocols send flags along with it.
_FLAG_OVERHEAD = {"LL": 2, "LL128": 128 / 120}


def merge_runs(runs: Sequence[Run]) -> list[Run]:
    """Files from the same hardware make one run, unless they measure the same thing twice."""
    merged: list[Run] = []
    for run in runs:
        keys = run.by_key().keys()
        for home in merged:
            alike = (home.hardware, home.settings) == (run.hardware, run.settings)
            if alike and not any(result.key in keys for result in home.results):
                home.source += f", {run.source}"
                home.command = "\n".join(filter(None, (home.command, run.command)))
                home.results += run.results
                home.absences += run.absences
                home.failures += run.failures
                home.complete &= run.complete
                home.machine = home.machine or run.machine
                home.link_gb_s = home.link_gb_s or run.link_gb_s
                home.hbm_gb_s = home.hbm_gb_s or run.hbm_gb_s
                break
        else:
            merged.append(copy.deepcopy(run))
    return merged


def baseline_backend(results: Sequence[SweepResult]) -> str | None:
    backends = {result.backend for result in results}
    present = (backend for backend in _BASELINES.get(results[0].mode, ()) if backend in backends)
    return next(present, None) if len(backends) > 1 else None


def speed_ups(
    ours: Iterable[SweepResult], theirs: Iterable[SweepResult]
) -> list[tuple[int, float]]:
    """At each size that both have."""
    times = {result.bytes: result.time_us for result in theirs}
    return sorted((r.bytes, times[r.bytes] / r.time_us) for r in ours if r.bytes in times)


def time_at(curve: Sequence[SweepResult], size: int) -> float | None:
    """Interpolated between the measured sizes, and never beyond them."""
    sizes, times = zip(*sorted((result.bytes, result.time_us) for result in curve), strict=True)
    return float(np.interp(size, sizes, times)) if sizes[0] <= size <= sizes[-1] else None


def link_factor(result: SweepResult) -> float | None:
    """Bytes over the busiest GPU's links, one way, for each byte of the message."""
    algorithm, _, protocol = result.path.partition("/")
    ranks, all_reduce = result.ranks, result.collective == "all_reduce"
    bus = bus_factor(result.collective, ranks)
    if algorithm == "NVLS" or re.search("LDMC_AGxSTMC", algorithm):
        return 1 if all_reduce else bus  # The switch reduces, so each GPU sends its data once.
    if algorithm in ("RING", "PAT", "TREE"):
        in_chain = algorithm == "TREE" and ranks > 2  # An inner rank sends both up and down.
        return (2 if in_chain else bus) * _FLAG_OVERHEAD.get(protocol, 1)
    if result.collective in ("broadcast", "reduce"):
        return None
    if algorithm == "one_shot" or re.match(r"[A-Za-z]+_(AGx)?LL", algorithm):
        return (ranks - 1 if all_reduce else bus) * _FLAG_OVERHEAD["LL"]
    if algorithm == "two_shot" and result.backend.startswith("tccl"):  # PyTorch's has no flags.
        return bus * _FLAG_OVERHEAD["LL"]
    if re.fullmatch(
        r"direct|tma_reduce|staged|channel|two_shot|\w+_(RSx)?(Tma)?(LD|ST)\w*", algorithm
    ):
        return bus
    return None


def hbm_factor(result: SweepResult) -> float:
    """The same for one GPU's memory, if each input is read and each output written once."""
    ranks = result.ranks
    if result.collective in ("all_gather", "broadcast"):
        return ranks if result.in_place else ranks + 1
    if result.collective in ("reduce_scatter", "reduce"):
        return ranks + 1
    if result.collective in ("gather", "scatter"):
        return 2 - 2 / ranks if result.in_place else 2
    return 2 * ranks
