"""What a call adds between other kernels, against the best that a user could have instead."""

from dataclasses import dataclass, replace
from statistics import geometric_mean

import pytest

from tccl.tools.bench.sweep.measure import Sweep, run_sweeps, sweep_variables
from tccl.tools.bench.sweep.results import AFTER
from tccl.tools.harness import vllm_kernels
from tccl.tools.harness.results import group_by, size_text, spread_text
from tccl.tools.harness.workload import shape_of_size

KIB, WIDTH = 1 << 10, 8192
LEAST = 0.97


@dataclass(frozen=True)
class Target:
    """`means` has each collective's least geometric mean after a fill. `least` is for any size."""

    title: str
    ours: str
    theirs: str
    sizes: tuple[int, ...]
    means: dict[str, float]
    least: float = 0
    ranks: tuple[int, ...] = (2, 4)
    after: tuple[str, ...] = ("fill",)
    mode: str = "graph"
    in_place: bool = False
    ctas: int | None = None
    norm_width: int | None = None
    rounds: int = 5

    def sweep(self, ranks):
        shapes = tuple(
            shape_of_size(name, size, ranks, "bfloat16", self.in_place, self.norm_width)
            for name in self.means
            for size in self.sizes
        )
        arms = tuple(filter(None, (self.ours, self.theirs)))
        return Sweep(arms, shapes, self.mode, self.ctas, self.rounds, after=self.after)

    def rehearsal(self):
        theirs = "" if self.norm_width else "gloo"  # Nothing else has a norm on CPU.
        return replace(self, theirs=theirs, sizes=self.sizes[:1], mode="eager", rounds=1)


def doubling(first, last):
    return tuple(first << power for power in range((last // first).bit_length()))


TARGETS = {
    "eager": Target(
        "Eager dist.all_reduce against torch's NCCL backend",
        *("tccl", "nccl-torch", (KIB,), {"all_reduce": 3}),
        mode="eager",
        in_place=True,
        rounds=15,
    ),
    "operator": Target(
        "ops.all_reduce against vLLM's kernel",
        *("tccl-op", "vllm", doubling(16 * KIB, 4096 * KIB), {"all_reduce": 1.2}, LEAST),
        after=("fill", "gemm"),
    ),
    "norm": Target(
        f"AllReduce with add and norm of width {WIDTH}, against {vllm_kernels.norm_label()}",
        *("tccl-op", "vllm", doubling(2 * WIDTH, 512 * 2 * WIDTH), {"all_reduce": 1.5}),
        norm_width=WIDTH,
    ),
    "symmetric": Target(
        "Collectives on 8 CTAs against symmetric NCCL at its best",
        *("tccl", "nccl-symmetric-best", doubling(KIB, 8192 * KIB)),
        {"all_reduce": 1.25, "reduce_scatter": 1.25, "all_gather": 1.1},
        LEAST,
        ranks=(2, 4, 8),
        in_place=True,
        ctas=8,
    ),
}


def judge(target, results):
    """Returns the rows of the target's table, and the marks that it misses."""
    rows, misses = [], []
    for (name, after), curve in group_by(results, lambda r: (r.collective, r.after)).items():
        ratios = []
        for size, own in group_by(curve, lambda result: result.bytes).items():
            found = {result.backend: result for result in own}
            pair = [found.get(target.ours), found.get(target.theirs)]
            ratio = pair[1].time_us / pair[0].time_us if all(pair) else None
            ratios += [ratio] if ratio else []
            times = (f"{each.time_us:.2f}" if each else "-" for each in pair)
            paths = ", ".join(f"{each.path or '-'}:{each.ctas or '-'}" for each in own)
            gain = f"{ratio:.2f}x" if ratio else "-"
            rows.append([name, AFTER[after], size_text(size), *times, gain, paths])
        mean = target.means[name] if after == "fill" else 0
        if ratios:
            rows.append([name, AFTER[after], "mean", "", "", spread_text(ratios), ""])
            if geometric_mean(ratios) < mean or min(ratios) < target.least:
                misses.append(f"{target.title}: {name} {AFTER[after]} is {spread_text(ratios)}")
    return rows, misses


@pytest.mark.parametrize("ranks", [4, 2, 8])
def test_targets(bench, request, ranks):
    """One launch for each rank count, since starting the ranks takes longer than measuring."""
    chosen = request.config.getoption("targets")
    targets = [TARGETS[name] for name in (chosen.split(",") if chosen else TARGETS)]
    targets = [target for target in targets if ranks in target.ranks]
    if not bench.on_gpu:
        targets = [target.rehearsal() for target in targets if ranks == 2]
    lacking = [t for t in targets if t.theirs == "vllm" and not vllm_kernels.installed()]
    if not (targets := [target for target in targets if target not in lacking]):
        pytest.skip("no target can be measured at this rank count")
    sweeps = [target.sweep(ranks) for target in targets]
    results = bench.run(
        run_sweeps,
        sweeps,
        ranks=ranks,
        deadline_s=request.config.getoption("deadline"),
        timeout_s=30,  # Importing vLLM is one step.
        variables=sweep_variables(ranks, bench.device),
    )
    misses = []
    problems, bench.problems = bench.problems, []  # Every table is printed before any is judged.
    for index, target in enumerate(targets):
        own = [
            result for case, found in bench.cases.items() if case[0] == index for result in found
        ]
        rows, missed = judge(target, own)
        misses += missed
        setting = ", ".join(filter(None, ("bf16", target.mode, own and own[0].sharing)))
        header = [
            "collective",
            "timed",
            "size",
            target.ours,
            target.theirs,
            "speed-up",
            "path:CTAs",
        ]
        bench.show(f"{target.title} ({setting}; microseconds added)", header, rows)
    assert not problems, "\n".join(map(str, problems))
    assert [result for result in results if result.wrong] == []
    assert len(results) == sum(len(s.backends) * len(s.shapes) * len(s.after) for s in sweeps)
    assert not bench.on_gpu or not misses, "\n".join(misses)
    if lacking:
        pytest.skip("the other targets hold, but vLLM is not installed")
