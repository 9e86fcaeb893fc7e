"""The three main collectives back to back, against NCCL at its defaults on the same few SMs."""

from dataclasses import replace
from statistics import geometric_mean

from tccl.tools.bench.sweep.measure import Sweep, run_sweeps
from tccl.tools.harness.results import size_text
from tccl.tools.harness.workload import shape_of_size

KIB, MIB = 1 << 10, 1 << 20
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather")
SIZES = (KIB, 16 * KIB, 128 * KIB, MIB, 8 * MIB, 32 * MIB, 256 * MIB)
CTAS = 8
# AllReduce in a graph, at 4 ranks.
LEAST_SPEED_UP, JUDGED_SIZES = 2.5, (KIB, 8 * MIB, 32 * MIB, 256 * MIB)


def shapes(collectives, sizes, ranks):
    return tuple(
        shape_of_size(collective, size, ranks, "bfloat16", in_place=True)
        for collective in collectives
        for size in sizes
    )


def compare(bench, title, sweeps, ranks, deadline_s):
    """Prints a row for each shape. A sweep's first backend is the baseline for its second."""
    sweeps = [replace(sweep, after=("call",)) for sweep in sweeps]
    results = bench.run(run_sweeps, sweeps, ranks=ranks, deadline_s=deadline_s)
    found = {(r.mode, r.collective, r.bytes, r.backend): r for r in results}
    columns = max((sweep.backends for sweep in sweeps), key=len)
    rows, speed_ups = [], {}
    for sweep in sweeps:
        for shape in sweep.shapes:
            key = (sweep.mode, shape.collective, shape.bytes(ranks))
            backends = [found.get((*key, backend)) for backend in sweep.backends]
            times = [f"{backend.time_us:.1f}" if backend else "-" for backend in backends]
            if all(backends[:2]):
                speed_ups[key] = backends[0].time_us / backends[1].time_us
            rows.append(
                [
                    *key[:2],
                    size_text(key[2]),
                    *times,
                    *[""] * (len(columns) - len(times)),
                    f"{speed_ups[key]:.2f}x" if key in speed_ups else "-",
                    " ".join(
                        f"{backend.path}:{backend.ctas or '-'}"
                        for backend in backends
                        if backend and backend.path
                    ),
                    sum(backend.wrong for backend in backends if backend),
                ]
            )
    header = ["mode", "collective", "size", *columns, "speed-up", "path:CTAs", "#wrong"]
    bench.show(f"{title} (bf16, in place, back to back, {CTAS} CTAs, microseconds)", header, rows)
    assert [result for result in results if result.wrong] == []
    return speed_ups


def test_against_nccl(bench, request):
    ranks = request.config.getoption("ranks")
    backends = (bench.baseline, "tccl", "tccl-tma", "tccl-staged")
    sizes = SIZES if bench.on_gpu else (KIB,)
    mode, eager_baseline = ("graph", "nccl-torch") if bench.on_gpu else ("eager", "gloo")
    rounds = 5 if bench.on_gpu else 1
    sweeps = [
        Sweep(backends, shapes(COLLECTIVES, sizes, ranks), mode, CTAS, rounds),
        Sweep((eager_baseline, "tccl"), shapes(COLLECTIVES, [KIB], ranks), "eager", CTAS, rounds),
    ]
    title = "Collectives; NCCL through its C API in graphs, and through torch when eager"
    speed_ups = compare(bench, title, sweeps, ranks, deadline_s=45)
    if bench.on_gpu and ranks == 4:
        judged = {size_text(size): speed_ups["graph", "all_reduce", size] for size in JUDGED_SIZES}
        assert min(judged.values()) >= LEAST_SPEED_UP, judged


def test_misaligned_buffers(bench, request):
    """Each rank's buffers start at another offset, which TMA's 16-byte rule excludes."""
    ranks = request.config.getoption("ranks")
    sizes, mode = (
        ([KIB << power for power in range(20)], "graph") if bench.on_gpu else ([KIB], "eager")
    )
    all_reduces = shapes(COLLECTIVES[:1], sizes, ranks)
    sweep = Sweep((bench.baseline, "tccl"), all_reduces, mode, CTAS, rounds=3, skewed=True)
    speed_ups = compare(bench, "Misaligned buffers", [sweep], ranks, deadline_s=45)
    assert not bench.on_gpu or geometric_mean(speed_ups.values()) >= 1


def test_two_rank_reductions(bench):
    """With two ranks both reductions give the same bits, so the faster should be the default."""
    sizes, mode = (SIZES[3:], "graph") if bench.on_gpu else ((KIB,), "eager")
    sweep = Sweep(("tccl", "tccl-tma"), shapes(COLLECTIVES[:2], sizes, 2), mode, CTAS)
    compare(bench, "The default reduction against reduction=tma", [sweep], 2, deadline_s=25)
