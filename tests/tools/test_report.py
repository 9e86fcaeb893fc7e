import html
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from matplotlib.text import Text
from typer.testing import CliRunner

from tccl.tools.bench.serving import Model
from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.cli import app
from tccl.tools.harness.results import Absence, Run
from tccl.tools.harness.saved import save
from tccl.tools.report import analysis, sections

NEW_LOG = Path(__file__).with_name("logs") / "new.txt"
ONE = SweepResult("nccl", "all_reduce", 4, 8, "graph", True, "bfloat16", 16384, 10.0, 0)


def report(tmp_path, *arguments):
    out = tmp_path / "report.md"
    result = CliRunner().invoke(app, ["report", *map(str, arguments), "--out", str(out)])
    return result, out.read_text() if out.exists() else None


def sweep(**varied):
    """tccl takes half of NCCL's time throughout."""
    return [
        replace(ONE, backend=backend, time_us=time_us, **dict(zip(varied, values, strict=True)))
        for backend, time_us in (("nccl", 10.0), ("tccl", 5.0))
        for values in itertools.product(*varied.values())
    ]


@pytest.mark.parametrize(("time_us", "tokens"), [(23.1, 271), (13.7, 456)])
def test_the_decoding_ceiling_agrees_with_the_study(time_us, tokens):
    assert round(Model(80, 8192, 1).tokens_per_second(time_us)) == tokens


def test_decoding_interpolates_but_never_extrapolates():
    curve = [ONE, replace(ONE, bytes=65536, time_us=16.0)]
    assert [analysis.time_at(curve, size) for size in (8192, 32768, 65537)] == [None, 12, None]


@pytest.mark.parametrize(
    ("path", "ranks", "factor"),
    [
        ("RING/SIMPLE", 4, 1.5),
        ("RING/LL", 4, 3),
        ("NVLS/SIMPLE", 6, 1),
        ("TREE/SIMPLE", 4, 2),
        ("direct", 8, 1.75),
        ("one_shot", 4, 6),
        ("AllReduce_RSxLD_AGxST", 4, 1.5),
        ("AllReduce_RSxLDMC_AGxSTMC", 4, 1),
        ("", 4, None),
    ],
)
def test_link_traffic_follows_the_algorithm(path, ranks, factor):
    assert analysis.link_factor(replace(ONE, path=path, ranks=ranks)) == factor


def test_only_tccls_two_shots_carry_flags():
    results = (
        replace(ONE, backend=backend, path="two_shot", ranks=4)
        for backend in ("tccl", "torch-symmetric")
    )
    assert [analysis.link_factor(result) for result in results] == [3, 1.5]


def test_a_shared_gpu_is_held_against_its_memory():
    result = replace(ONE, bytes=250_000_000, time_us=1000.0, ranks_per_gpu=4)
    [table] = sections.traffic(Run("", "H100", 478, 4000, results=[result]))
    assert "ranks share one GPU and its SMs; HBM peak 4000 GB/s" in table.title
    assert table.rows[0][-3:] == ["250.0", "375.0", "2000.0 (50%)"]


@pytest.mark.parametrize(
    ("section", "varied"),
    [(sections.against_ctas, "max_ctas"), (sections.against_ranks, "ranks")],
)
def test_budgets_and_ranks_are_compared_at_a_size_that_all_have(section, varied):
    results = [*sweep(**{varied: (2, 4)}), replace(ONE, bytes=1 << 30)]
    [plot] = section(Run("", "H100", results=results))
    assert {panel.title for panel in plot.panels} == {"all_reduce, 16 KiB"}
    assert [[x for x, _ in line.points] for line in plot.panels[-1].lines] == [[2, 4], [2, 4]]


def test_a_raw_log_gives_the_studys_figures(tmp_path):
    result, text = report(tmp_path, NEW_LOG, "--link-gb-s", "478")
    assert result.exit_code == 0, result.output
    assert "| RING/SIMPLE | 24 | 244.0 (51%) | 366.0 (77%) | 366.0 (77%) |" in text
    assert "| 4 ranks, eager, float32, in place, back to back | 271 (23.1 us) |" in text


def test_files_merge_unless_they_repeat_a_measurement(tmp_path):
    graph, eager = sweep(mode=["graph"]), sweep(mode=["eager"])
    slower = [replace(result, time_us=4 * result.time_us, wrong=7) for result in graph]
    for name, results in {"graph": graph, "eager": eager, "slower": slower}.items():
        save(Run("", "H100", results=results), tmp_path / name)
    _, text = report(
        tmp_path, *(tmp_path / f"{name}.json" for name in ("graph", "eager", "slower"))
    )
    first, second = text.split("## Run 2")
    assert "| 2.00x (2.00 to 2.00) |" in first
    assert "### Eager against graph" in first
    assert "| all_reduce | tccl | 0.25x (0.25 to 0.25) |" in second
    assert "Wrong results" in second
    assert "Wrong results" not in first
    plots = re.findall(r"\]\((.*png)\)", text)
    assert len(plots) == 5
    assert all((tmp_path / plot).read_bytes().startswith(b"\x89PNG") for plot in plots)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 2', '"version": 3', "version 3"),
        ('"after": "call"', '"after": "lunch"', "result 1: after is 'lunch'"),
        ('"version": 2,', '"version": 2', "line 4"),
        ('"time_us": 10.0', '"time_us": "10"', "result 1: time_us is '10', expected float"),
        ('"time_us": 10.0', '"time_us": NaN', "result 1: time_us is nan"),
        ('"bytes"', '"size"', "result 1: bytes is missing"),
        ("tccl bench", "other", "not saved by"),
        ('"time_us": 10.0', '"time_us": 1e-320', "result 1: time_us is 1e-320"),
        ('"ranks": 4', '"ranks": true', "result 1: ranks is True, expected int"),
        ('"max_ctas": 8', '"max_ctas": -8', "result 1: max_ctas is -8"),
        ('"p99_us": null', '"p99_us": Infinity', "result 1: p99_us is inf"),
        pytest.param("16384", "9" * 400, "result 1: bytes is 999", id="long number"),
        pytest.param("{}", "[" * 32 + "]" * 32, "deeper than 32 levels", id="deep"),
        pytest.param("{}", "[" * 100_000, "deeper than 32 levels", id="deeper"),
        ("H100", "H\xe9", "its encoding is not UTF-8"),
    ],
)
def test_every_unreadable_file_is_named_and_nothing_is_written(tmp_path, old, new, complaint):
    path = tmp_path / "run.json"
    save(Run("", "H100", results=[ONE]), path)
    path.write_text(path.read_text().replace(old, new), "cp1252")
    result, text = report(tmp_path, path, NEW_LOG, tmp_path / "run.csv", tmp_path / "gone.txt")
    assert (result.exit_code, text) == (1, None)
    assert re.search(
        f"run.json.*{complaint}.*\n.*run.csv: give.*\n.*gone.txt: No such", result.output
    )


def test_a_failed_log_is_reported_as_failed(tmp_path):
    failed = NEW_LOG.with_name("old_failed.txt")
    result, text = report(tmp_path, failed, NEW_LOG, "--collective=all_reduce")
    assert "old_failed.txt FAILED" in result.output
    first, second = text.split("## Run 2")
    assert re.search(r"(?s)This run FAILED.*3e\+02.*1 FAILED", first)
    assert "FAILED" not in second


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_run_as_editors_save_it(tmp_path, encoding):
    save(Run("", "H100", results=[ONE]), path := tmp_path / "run.json")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert "| all_reduce | nccl | 10.0 at 16 KiB |" in report(tmp_path, path)[1]


def test_labels_stay_text_in_the_markdown_and_the_plots(tmp_path, monkeypatch):
    labels = ["$ARM_$RUN", "_new_", "<script>", "a\n# b", "*[x](y)*|`z`\\", "&amp; ~~\ud800~~"]
    shown = [label.replace("\n", "\\n").replace("\ud800", "\\ud800") for label in labels]
    everything, drawn, savefig = " ".join(labels), set(), Figure.savefig

    def watch(figure, *arguments, **options):
        savefig(figure, *arguments, **options)
        drawn.update(text.get_text() for text in figure.findobj(Text) if not text.get_parse_math())

    monkeypatch.setattr(Figure, "savefig", watch)
    run = Run("", everything, command=f"```\n{everything}", absences=[Absence(*[everything] * 3)])
    run.results = [replace(ONE, backend=label, dtype=everything, path=label) for label in labels]
    run.machine = {"versions": {"- " + everything: everything}}
    save(replace(run, hardware="HARDWARE", results=[ONE]), path := tmp_path / "<b>.json")
    document = json.loads(path.read_text()) | {"hardware": everything}
    rows = [vars(result) | {"arm": result.backend} for result in run.results]
    path.write_text(json.dumps(document | {"results": rows}))
    page = MarkdownIt().enable(["table", "strikethrough"]).render(report(tmp_path, path)[1])
    tags = {"h1", "h2", "h3", "p", "pre", "code", "strong", "img"}
    assert set(re.findall(r"<(\w+)", page)) == tags | {"table", "thead", "tbody", "tr", "th", "td"}
    assert (page.count("<h1>"), page.count("<code>")) == (1, 1)
    assert f"<h2>Run 1: {html.escape(' '.join(shown))}</h2>" in page
    for label in shown:
        assert f"<td>{html.escape(label)}</td>" in page
        assert label in drawn


@pytest.mark.parametrize(
    ("varied", "complaint"),
    [("backend", "1002 curves in a plot, and its limit is 200"), ("dtype", "501 plots")],
)
def test_a_report_past_its_limits_is_refused_before_it_is_drawn(tmp_path, varied, complaint):
    results = [replace(ONE, **{varied: str(number)}) for number in range(501)]
    save(Run("", "H100", results=results), tmp_path / "run")
    result, _ = report(tmp_path, tmp_path / "run.json")
    assert result.exit_code == 1
    assert complaint in result.output
    assert not list(tmp_path.glob("report*"))


def test_a_file_that_is_too_large_is_refused(tmp_path):
    with (tmp_path / "large.log").open("wb") as file:
        file.truncate(1 << 32)
    assert "large.log: it is larger than 64 MiB" in report(tmp_path, file.name)[0].output


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    log = tmp_path / "läuft.log"
    log.write_text("")
    result = CliRunner(charset="ascii").invoke(app, ["report", str(log)])
    assert result.exit_code == 1
    assert r"l\xe4uft.log: no table" in result.output
