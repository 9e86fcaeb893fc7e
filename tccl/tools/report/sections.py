"""The report's sections. Each yields nothing if the run lacks what it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from tccl.tools.bench.overlap.results import OVERLAP, OverlapResult, Times, by_setting, means
from tccl.tools.bench.serving import Model
from tccl.tools.bench.sweep.results import AFTER, SweepResult
from tccl.tools.harness.results import Run, group_by, size_text, spread_text
from tccl.tools.report import analysis
from tccl.tools.report.plots import SIZE, Line, Panel, Plot

_COLUMNS, _PLOTTED = 3, (SweepResult, OverlapResult)
_SMALL_BYTES = 1 << 20
_TIME, _BUSBW, _ALGBW = "time (us)", "busbw (GB/s)", "algbw (GB/s)"
_backend, _collective, _bytes = attrgetter("backend"), attrgetter("collective"), attrgetter("bytes")
_UNBUDGETED = ("torch-symmetric", "vllm")
_IN_TURN = ("then-nccl", "then-gloo", "then-tccl")
_DRAWN = (OVERLAP, "then-tccl", "overlap-nccl", "overlap-gloo", "mm")
Results = Sequence[SweepResult]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def setting(result: SweepResult, without: str = "") -> str:
    """All that a result depends on but backend, collective, size and the part `without`."""
    parts = {
        "ranks": f"{result.ranks} ranks",
        "mode": result.mode,
        "max_ctas": f"at most {result.max_ctas} CTAs" if result.max_ctas else "",
        "dtype": result.dtype,
        "in_place": "in place" if result.in_place else "out of place",
        "norm": result.norm,
        "after": AFTER[result.after],
        "sharing": result.sharing,
    }
    return ", ".join(text for name, text in parts.items() if text and name != without)


def _settings(results: Results, without: str = "") -> dict[str, list[SweepResult]]:
    return group_by(results, lambda result: setting(result, without))


def _curves(results: Results) -> dict[tuple[str, str], list[SweepResult]]:
    """By collective and backend, in order of size."""
    curves = group_by(results, attrgetter("collective", "backend"))
    return {key: sorted(curve, key=_bytes) for key, curve in curves.items()}


def _lines(results: Results, x: str, y: str) -> list[Line]:
    point: Callable[[SweepResult], tuple[float, float]] = attrgetter(x, y)
    return [
        Line(backend, sorted(map(point, own)))
        for backend, own in group_by(results, _backend).items()
    ]


def _speed_ups(results: Results) -> tuple[str | None, list[Line]]:
    baseline, backends = analysis.baseline_backend(results), group_by(results, _backend)
    if baseline is None:
        return None, []
    theirs = backends.pop(baseline)
    lines = (Line(backend, analysis.speed_ups(ours, theirs)) for backend, ours in backends.items())
    return baseline, [line for line in lines if line.points]


def _grids(title: str, columns: Sequence[Sequence[Panel]]) -> Iterator[Plot]:
    """Each collective has a column of panels; a row that is empty throughout is left out."""
    for start in range(0, len(columns), _COLUMNS):
        some = columns[start : start + _COLUMNS]
        rows = [row for row in zip(*some, strict=True) if any(panel.lines for panel in row)]
        across = len(some) if len(some) > 1 else len(rows)
        yield Plot(title, [panel for row in rows for panel in row], across)


def against_size(run: Run) -> Iterator[Plot | Table]:
    for title, results in _settings(run.of(SweepResult)).items():
        columns, rows = [], []
        for name, own in group_by(results, _collective).items():
            baseline, lines = _speed_ups(own)
            columns.append(
                [
                    Panel(name, SIZE, _TIME, "log", _lines(own, "bytes", "time_us")),
                    Panel(name, SIZE, _BUSBW, "linear", _lines(own, "bytes", "busbw")),
                    Panel(name, SIZE, f"speed-up over {baseline or 'no baseline'}", "ratio", lines),
                ]
            )
            gains = {line.label: spread_text([y for _, y in line.points]) for line in lines}
            for (_, backend), curve in _curves(own).items():
                peak = max(curve, key=attrgetter("busbw"))
                floor = f"{curve[0].time_us:.1f} at {size_text(curve[0].bytes)}"
                best = f"{peak.busbw:.1f} at {size_text(peak.bytes)}"
                rows.append(
                    [
                        name,
                        backend,
                        floor,
                        best,
                        "baseline" if backend == baseline else gains.get(backend),
                    ]
                )
        header = ["collective", "arm", _TIME, f"peak {_BUSBW}", "speed-up: mean (range)"]
        yield Table(title, header, rows)
        yield from _grids(title, columns)


def _at_common_size(
    results: Results, varied: str, pick: Callable[[list[int]], int]
) -> list[SweepResult]:
    """The results at one size, of those that the most values of `varied` have."""
    by_size = group_by(results, _bytes)
    spread = {size: len(set(map(attrgetter(varied), own))) for size, own in by_size.items()}
    most = max(spread.values())
    return by_size[pick([size for size in spread if spread[size] == most])] if most > 1 else []


def _panel_at(results: Results, x: str, x_label: str, y: str, y_label: str) -> Panel:
    title = f"{results[0].collective}, {size_text(results[0].bytes)}"
    return Panel(title, x_label, y_label, "linear", _lines(results, x, y))


def against_ctas(run: Run) -> Iterator[Plot]:
    budgeted = [r for r in run.of(SweepResult) if r.max_ctas and r.backend not in _UNBUDGETED]
    for title, results in _settings(budgeted, "max_ctas").items():
        columns = [
            [_panel_at(largest, "max_ctas", "CTA budget", "busbw", _BUSBW)]
            for own in group_by(results, _collective).values()
            if (largest := _at_common_size(own, "max_ctas", max))
        ]
        yield from _grids(title, columns)


def against_ranks(run: Run) -> Iterator[Plot]:
    for title, results in _settings(run.of(SweepResult), "ranks").items():
        columns = [
            [
                _panel_at(_at_common_size(own, "ranks", min), "ranks", "ranks", "time_us", _TIME),
                _panel_at(largest, "ranks", "ranks", "algbw", _ALGBW),
                _panel_at(largest, "ranks", "ranks", "busbw", _BUSBW),
            ]
            for own in group_by(results, _collective).values()
            if (largest := _at_common_size(own, "ranks", max))
        ]
        yield from _grids(title, columns)


def _with_tail(of_mode: tuple[str, Results]) -> Line:
    mode, curve = of_mode
    points = [(result.bytes, result.p50_us or result.time_us) for result in curve]
    return Line(mode, points, [r.p99_us or y for r, (_, y) in zip(curve, points, strict=True)])


def eager_against_graph(run: Run) -> Iterator[Plot]:
    small = [result for result in run.of(SweepResult) if result.bytes <= _SMALL_BYTES]
    for title, results in _settings(small, "mode").items():
        by_collective = group_by(results, _collective)
        own = by_collective.get("all_reduce") or next(iter(by_collective.values()))
        panels = [
            Panel(", ".join(key), SIZE, _TIME, "log", [*map(_with_tail, sorted(modes.items()))])
            for key, curve in _curves(own).items()
            if len(modes := group_by(curve, attrgetter("mode"))) > 1
        ]
        if panels:
            yield Plot(f"{title}; p50, shaded to p99", panels, min(len(panels), _COLUMNS), True)


def traffic(run: Run) -> Iterator[Table]:
    if run.hardware == "CPU":
        return
    for title, results in _settings(run.of(SweepResult)).items():
        shared = results[0].ranks_per_gpu > 1
        peak, rows = run.hbm_gb_s if shared else run.link_gb_s, []
        for (name, backend), curve in sorted(_curves(results).items(), key=lambda item: item[0][0]):
            last = curve[-1]
            factor = analysis.link_factor(last)
            if shared:
                factor = analysis.hbm_factor(last) * last.ranks_per_gpu / last.ranks
            physical = factor and factor * last.algbw
            speeds = [f"{s:.1f}" if s else None for s in (last.algbw, last.busbw, physical)]
            shares = [s and peak and f"{s / peak:.0%}" for s in (last.algbw, last.busbw, physical)]
            ran = [name, backend, size_text(last.bytes), last.path or None, last.ctas]
            if shared:  # algbw and busbw describe links, and there are none.
                shares[:2] = None, None
            cells = zip(speeds, shares, strict=True)
            rows.append([*ran, *(f"{gb_s} ({share})" if share else gb_s for gb_s, share in cells)])
        medium = "HBM" if shared else "link"
        known = f"{medium} peak {peak:.0f} GB/s" if peak else f"{medium} peak unknown"
        header = ["collective", "arm", "size", "path", "SMs", "algbw", "busbw", f"{medium} traffic"]
        yield Table(f"{title}; {known}", header, rows)


def decoding(run: Run, model: Model) -> Iterator[Table]:
    reductions = [result for result in run.of(SweepResult) if result.collective == "all_reduce"]
    backends, rows = list(group_by(reductions, _backend)), []
    for title, results in _settings(reductions).items():
        cells = {
            backend: f"{model.tokens_per_second(time_us):.0f} ({time_us:.1f} us)"
            for backend, curve in group_by(results, _backend).items()
            if (time_us := analysis.time_at(curve, model.message_bytes))
        }
        if cells:
            rows.append([title, *map(cells.get, backends)])
    if rows:
        title = (
            f"Tokens a second, at most, for {model.layers} layers of width {model.width} and batch "
            f"{model.batch}: {2 * model.layers} AllReduces of {size_text(model.message_bytes)} each"
        )
        yield Table(title, ["setting", *backends], rows)


def _overlap_panel(times: Times, baseline: str, columns: int, depth: int) -> Panel:
    points = {
        backend: sorted(
            (shape[0], backends[baseline] / backends[backend])
            for shape, backends in times.items()
            if shape[1:] == (columns, depth) and {backend, baseline} <= backends.keys()
        )
        for backend in _DRAWN
        if backend != baseline
    }
    lines = [Line(backend, own) for backend, own in points.items() if own]
    return Panel(f"N = {columns}, K = {depth}", "M", f"speed-up over {baseline}", "ratio", lines)


def overlap(run: Run) -> Iterator[Plot | Table]:
    for title, times in by_setting(run.of(OverlapResult)).items():
        yield Table(title, ["figure", "mean over the shapes (range)"], list(means(times)))
        measured = {backend for backends in times.values() for backend in backends}
        baseline = next((backend for backend in _IN_TURN if backend in measured), "")
        panels = [
            _overlap_panel(times, baseline, *sizes) for sizes in sorted({s[1:] for s in times})
        ]
        if panels := [panel for panel in panels if panel.lines]:
            yield Plot(title, panels, min(len(panels), _COLUMNS), same_y=True)


def as_printed(run: Run) -> Iterator[Table]:
    """For the benchmarks that have no section of their own."""
    rest, by_key = [r for r in run.results if not isinstance(r, _PLOTTED)], run.by_key()
    for title, results in group_by(rest, lambda result: result.title(run.hardware)).items():
        yield Table(title, results[0].HEADER, [result.cells(by_key) for result in results])


def compared(first: Run, later: Run) -> Iterator[Plot | Table]:
    """Ranks may share a GPU in one run alone, so each title gives the later run's setting."""
    before = _settings(first.of(SweepResult), "sharing")
    for key, results in _settings(later.of(SweepResult), "sharing").items():
        theirs = _curves(before.get(key, []))
        lines: dict[str, list[Line]] = {}
        for (name, backend), curve in _curves(results).items():
            if points := analysis.speed_ups(curve, theirs.get((name, backend), [])):
                lines.setdefault(name, []).append(Line(backend, points))
        rows = [
            [name, line.label, spread_text([y for _, y in line.points])]
            for name, own in lines.items()
            for line in own
        ]
        if rows:
            title, y_label = setting(results[0]), "speed-up over run 1"
            yield Table(title, ["collective", "arm", f"{y_label}: mean (range)"], rows)
            yield from _grids(title, [[Panel(n, SIZE, y_label, "ratio", lines[n])] for n in lines])
