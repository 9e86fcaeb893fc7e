"""Lay the sections out as Markdown."""

import html
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from tccl.files import replace_text
from tccl.tools.bench.overlap.results import OverlapResult
from tccl.tools.bench.serving import Model
from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.harness.results import Result, Run, printable, size_text
from tccl.tools.harness.saved import UnreadableError
from tccl.tools.harness.vllm_kernels import WITHOUT_FLASHINFER
from tccl.tools.report import sections
from tccl.tools.report.analysis import merge_runs
from tccl.tools.report.plots import Plot, Plotter
from tccl.tools.report.sections import Table

_MOST_RUNS, _MOST_PLOTS, _MOST_CURVES, _MOST_FAILURES = 500, 500, 200, 20
_MARKUP = re.compile(r"[\\`*\[\]|$~]|#(?!\w)|(?<![^\W_])_|_(?![^\W_])")  # _ is plain in a word
_SIZE = (
    "Times are for one call; after other kernels, they are what the call adds. Speed-ups are "
    "geometric means over the sizes."
)
_CTAS = "How much bandwidth each library gets from a budget of SMs."
_MODES = (
    "The line is the median of calls timed one by one, and the band reaches their 99th "
    "percentile. A log of nccl-tests has only a mean, unless it was timed by iteration."
)
_RANKS = "busbw is algbw times a ring's factor, so it can rise with the ranks while algbw falls."
_TRAFFIC = (
    "At the largest size, in GB/s and as a share of the peak. Link traffic is what the algorithm "
    "that ran puts on one GPU's links, one way; only for a ring is that busbw. It is blank where "
    "the algorithm is unknown. Where ranks share a GPU no link is used, and HBM traffic counts "
    "each input read once and each output written once."
)
_DECODING = "The rate for each sequence if nothing but tensor parallelism's AllReduces took time."
_OVERLAP = (
    "Speed-ups are over torch's GEMM and then NCCL or gloo. Ranks that share a GPU are each held "
    "to their share of its SMs, but compete for its memory."
)
_COMPARED = "Above 1, this run is the faster."


def write_report(runs: Sequence[Run], model: Model, out: Path) -> int:
    """Returns the number of plots. Past a limit it raises, and writes nothing."""
    _require(len(runs), _MOST_RUNS, "files and tests")
    blocks = list(_blocks(merge_runs(runs), model))
    plots = [block[1] for block in blocks if isinstance(block, tuple)]
    _require(len(plots), _MOST_PLOTS, "plots")
    for plot in plots:
        _require(sum(len(panel.lines) for panel in plot.panels), _MOST_CURVES, "curves in a plot")
    plotter = Plotter(out.with_name(f"{out.stem}-plots"))
    texts = [_image(*block, plotter) if isinstance(block, tuple) else block for block in blocks]
    replace_text(out, "\n\n".join(texts) + "\n")
    return len(plots)


def _require(count: int, most: int, what: str) -> None:
    if count > most:
        raise UnreadableError(f"the report would have {count} {what}, and its limit is {most}")


def _blocks(runs: Sequence[Run], model: Model) -> Iterator[str | tuple[Run, Plot]]:
    yield "# Collective performance"
    for number, run in enumerate(runs, 1):
        yield from [f"## Run {number}: {_text(run.hardware)}", *_introduction(run)]
        yield from map(_table, sections.as_printed(run))
        contents: list[tuple[str, str, Iterable[Plot | Table]]] = [
            ("Latency, bandwidth and speed-up", _SIZE, sections.against_size(run)),
            ("Bandwidth against CTAs", _CTAS, sections.against_ctas(run)),
            ("Eager against graph", _MODES, sections.eager_against_graph(run)),
            ("Scaling over ranks", _RANKS, sections.against_ranks(run)),
            ("Physical traffic", _TRAFFIC, sections.traffic(run)),
            ("The ceiling on decoding", _DECODING, sections.decoding(run, model)),
            ("Overlap with a GEMM", _OVERLAP, sections.overlap(run)),
        ]
        if number > 1:
            contents.append(("Against run 1", _COMPARED, sections.compared(runs[0], run)))
        lacking = []
        for heading, remark, items in contents:
            if shown := [_table(e) if isinstance(e, Table) else (run, e) for e in items]:
                yield from [f"### {heading}", remark, *shown]
            else:
                lacking.append(heading[0].lower() + heading[1:])
        if lacking:
            yield f"This run holds too little for: {'; '.join(lacking)}."


def _text(value: object) -> str:
    """As Markdown that shows just these characters."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(printable(value), quote=False))


def _introduction(run: Run) -> Iterator[str]:
    yield f"From {_text(run.source)}."
    if run.command:
        yield "\n".join(f"    {printable(line)}" for line in run.command.split("\n"))
    if isinstance(versions := run.machine.get("versions"), dict):
        yield _text(f"With {', '.join(f'{name} {text}' for name, text in versions.items())}.")
    if run.failures:
        shown = [[failure] for failure in run.failures[:_MOST_FAILURES]]
        header = [f"{len(shown)} of {len(run.failures)} lines"]
        yield _table(Table("This run FAILED", header, shown))
    shared = "share one GPU" in str(run.settings.get("placement"))
    if shared or any(getattr(result, "ranks_per_gpu", 1) > 1 for result in run.results):
        yield "**Where ranks share one GPU, figures say nothing about NVLink.**"
    if any(result.path == WITHOUT_FLASHINFER for result in run.of(SweepResult)):
        yield f"**With add and norm, `vllm` is {WITHOUT_FLASHINFER}.**"
    if not run.complete:
        yield "**This run was cut short.**"
    if rows := [_wrong_row(result, run) for result in run.results if result.failed]:
        header = ["setting", "collective", "arm", "size", "#wrong"]
        yield _table(Table("Wrong results", header, rows))
    if run.absences:
        rows = [[each.backend, each.what, each.reason] for each in dict.fromkeys(run.absences)]
        yield _table(Table("Not measured", ["arm", "for", "why"], rows))


def _wrong_row(r: Result, run: Run) -> list[object]:
    if isinstance(r, SweepResult):
        return [sections.setting(r), r.collective, r.backend, size_text(r.bytes), r.wrong]
    if isinstance(r, OverlapResult):
        return [r.setting, r.collective, r.backend, r.shape, r.wrong]
    return [r.title(run.hardware), None, r.backend, None, None]


def _image(run: Run, plot: Plot, plotter: Plotter) -> str:
    path = plotter.draw(run.hardware, plot)
    return f"![{_text(plot.title)}]({quote(os.fsencode(path.parent.name))}/{path.name})"


def _table(table: Table) -> str:
    def row(cells: Sequence[object]) -> str:
        texts = ("" if cell is None else _text(cell) for cell in cells)
        return f"| {' | '.join(texts)} |"

    rule = ["---"] * len(table.header)
    return f"**{_text(table.title)}**\n\n" + "\n".join(map(row, [table.header, rule, *table.rows]))
