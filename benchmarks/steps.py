"""Time a whole job's step on tccl and on a baseline."""

import statistics
from dataclasses import dataclass
from functools import partial

from tccl.tools.harness.comparison import Finished
from tccl.tools.harness.counters import CounterDelta, warm_up
from tccl.tools.harness.timing import time_us

CTAS = 16  # tccl's default. NCCL's own would not fit on a GPU that ranks share.


@dataclass(frozen=True)
class Figures:
    case: str
    backend: str
    milliseconds: float
    direct_share: float
    staged_because: str
    outcome: float


def compare_steps(comparison, case, makers, rounds):
    """Each backend's maker gives a job, which has `groups`, `step()` and `outcome()`."""
    if case in comparison.finished:
        return
    device, jobs = comparison.rank.device, {}

    def groups_of(backend):
        return jobs[backend].groups if backend == "tccl" else []

    def start(backend):
        job = jobs[backend] = makers[backend]()
        job.step()
        job.step()  # DDP rebuilds its buckets in its second step.
        warm_up(job.step, groups_of(backend), device, limit_s=4)

    for backend in [backend for backend in makers if backend not in comparison.dropped]:
        comparison.run_as(backend, start, backend)
    deltas = {backend: CounterDelta(groups_of(backend), device) for backend in jobs}
    samplers = {backend: partial(time_us, job.step, device, 2) for backend, job in jobs.items()}
    for backend, samples in comparison.sample(samplers, rounds).items():
        delta = deltas[backend]
        reasons = " ".join(reason for reason, _ in delta.gained("staged_because").most_common())
        share, outcome = delta.direct_share(), comparison.run_as(backend, jobs[backend].outcome)
        milliseconds = statistics.median(samples) / 1e3
        comparison.report(Figures(case, backend, milliseconds, share, reasons, outcome))
    comparison.report(Finished(case))


def show_steps(bench, title, outcome_name, figures):
    """Returns each case's figures on tccl and on the baseline."""
    found = {(figure.case, figure.backend): figure for figure in figures}
    rows = []
    for figure in figures:
        baseline, ours = found.get((figure.case, bench.baseline)), figure.backend == "tccl"
        rows.append(
            [
                figure.case,
                figure.backend,
                f"{figure.milliseconds:.2f}",
                f"{baseline.milliseconds / figure.milliseconds:.2f}x" if ours and baseline else "",
                f"{figure.direct_share:.1%}" if ours else "",
                figure.staged_because,
                f"{figure.outcome:.5g}",
            ]
        )
    header = ["case", "backend", "ms a step", "speed-up", "direct", "staged because", outcome_name]
    bench.show(f"{title} ({CTAS} CTAs a group)", header, rows)
    return [(found[case, "tccl"], found[case, bench.baseline]) for case in dict(found.keys())]
