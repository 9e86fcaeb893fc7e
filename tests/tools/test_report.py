import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tccl.bench.report import Model, analysis, sections
from tccl.bench.results import Result
from tccl.bench.saved import Run, save
from tccl.cli import app

NEW_LOG = Path(__file__).with_name("logs") / "new.txt"
ONE = Result("nccl", "all_reduce", 4, 8, "graph", True, "bfloat16", 16384, 10.0, 0)


def report(tmp_path, *arguments):
    out = tmp_path / "report.md"
    result = CliRunner().invoke(app, ["report", *map(str, arguments), "--out", str(out)])
    return result, out.read_text() if out.exists() else None


def sweep(**varied):
    """tccl takes half of NCCL's time throughout."""
    return [
        replace(ONE, arm=arm, time_us=time_us, **dict(zip(varied, values, strict=True)))
        for arm, time_us in (("nccl", 10.0), ("tccl", 5.0))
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
        replace(ONE, arm=arm, path="two_shot", ranks=4) for arm in ("tccl", "torch-symmetric")
    )
    assert [analysis.link_factor(result) for result in results] == [3, 1.5]


def test_a_shared_gpu_is_held_against_its_memory():
    result = replace(ONE, bytes=250_000_000, time_us=1000.0, ranks_per_gpu=4)
    [table] = sections.traffic(Run("", "H100", 478, 4000, results=[result]))
    assert "ranks share one GPU; HBM peak 4000 GB/s" in table.title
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
    assert "| 4 ranks, eager, float32, in place | 271 (23.1 us) |" in text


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
        ('"version": 1', '"version": 2', "version 2"),
        ('"version": 1,', '"version": 1', "line 4"),
        ('"time_us": 10.0', '"time_us": "10"', "result 1: time_us is '10', expected float"),
        ('"time_us": 10.0', '"time_us": NaN', "result 1: time_us is nan"),
        ('"bytes"', '"size"', "result 1: bytes is missing"),
        ("tccl bench", "other", "not saved by"),
    ],
)
def test_every_unreadable_file_is_named_and_nothing_is_written(tmp_path, old, new, complaint):
    path = tmp_path / "run.json"
    save(Run("", "H100", results=[ONE]), path)
    path.write_text(path.read_text().replace(old, new))
    result, text = report(tmp_path, path, NEW_LOG, tmp_path / "run.csv", tmp_path / "gone.txt")
    assert (result.exit_code, text) == (1, None)
    assert re.search(
        f"run.json.*{complaint}.*\n.*run.csv: give.*\n.*gone.txt: No such", result.output
    )


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    log = tmp_path / "läuft.log"
    log.write_text("")
    result = CliRunner(charset="ascii").invoke(app, ["report", str(log)])
    assert result.exit_code == 1
    assert r"l\xe4uft.log: no table" in result.output
