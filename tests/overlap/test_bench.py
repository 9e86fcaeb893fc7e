"""`tccl bench overlap`."""

import csv
from dataclasses import replace
from unittest import mock

import pytest
from typer.testing import CliRunner

from harness import each_engine, on_ranks
from overlap.case import each_collective, gemm_module
from tccl.overlap import pipelines
from tccl.overlap.tiling import Product, Schedule
from tccl.tools.bench.overlap.operands import Operands
from tccl.tools.bench.overlap.results import OverlapResult, by_setting, means
from tccl.tools.bench.overlap.variants import Variants
from tccl.tools.cli import app


def run_bench(options):
    return CliRunner().invoke(app, ["bench", "overlap", *options.split()])


@pytest.mark.whole_gpu
def test_it_prints_saves_and_can_be_reported(tmp_path, device):
    shapes = "--collectives all_reduce,all_gather --rows 511,1K,1G --columns 64 --depths 32"
    budgets = "--ctas 4 --modes eager,graph" if device == "cuda" else ""
    result = run_bench(f"{shapes} {budgets} --ranks 2 --device {device} --out {tmp_path}/run")
    assert result.exit_code == 0, result.output
    assert "speed of overlap over then-tccl" in result.output
    assert "not measured: every arm for 1073741824 x 64 x 32 at 2 ranks" in result.output
    with (tmp_path / "run.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["arm"] == "overlap"]
    assert {(row["rows"], row["wrong"]) for row in rows} == {("512", "0"), ("1024", "0")}
    report = CliRunner().invoke(app, ["report", f"{tmp_path}/run.json", f"--out={tmp_path}/r.md"])
    assert report.exit_code == 0, report.output
    assert "![all_gather, 2 ranks, default CTAs" in (tmp_path / "r.md").read_text()


@each_engine
@each_collective
@on_ranks(2)
def test_every_variant_is_right_and_its_check_can_fail(me, collective):
    operands = Operands(Product(collective, 2, 136, 8, 40), "float16", me.rank, me.device)
    # A second tccl group stands in for the other library.
    groups = {"nccl": me.group(max_ctas=1), "tccl": me.group(max_ctas=1)}
    with (
        gemm_module(me),
        mock.patch.object(pipelines, "suits_gemm", return_value=True),
        mock.patch.object(pipelines, "schedule_for", return_value=Schedule(1, 1)),
        mock.patch("tccl.tools.bench.overlap.variants.time_us", return_value=1),
        mock.patch("tccl.tools.bench.overlap.variants.warm_up"),
    ):
        variants = {
            name: make() for name, make in Variants(operands, groups, 1).makers(try_all=True)
        }
        operands.make_exact()
        operands.expected[-1, -1] += 1
        wrong = {name: v.count_wrong().item() for name, v in variants.items() if v.count_wrong}
    whole = ("then-nccl", "then-tccl", "overlap-nccl", "overlap", "overlap-best")
    assert wrong == {"gemm": 0, "gemm-held": 0} | dict.fromkeys(whole, 1)


def test_the_summary():
    one = OverlapResult("", "all_reduce", 2, 4, "bfloat16", 8, 8, 8, 0)
    times = {"overlap": 110, "then-nccl": 220, "gemm-held": 100, "collective": 50}
    results = [replace(one, backend=backend, time_us=time_us) for backend, time_us in times.items()]
    results += [
        replace(r, rows=16, time_us=100 if r.backend == "overlap" else 800) for r in results[:2]
    ]
    [(setting, times)] = by_setting(results).items()
    assert setting == "all_reduce, 2 ranks, at most 4 CTAs, bfloat16"
    assert dict(means(times)) == {
        "speed of overlap over then-nccl": "4.00x (2.00 to 8.00)",
        "hidden of the shorter step": "80% (80% to 80%)",
    }


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--depths 0", "--depths: '0' is not a size"),
        ("--collectives broadcast", "'broadcast' is none of"),
        ("--dtypes float32", "'float32' is none of"),
        ("--modes graph", "'graph' is none of eager"),
        ("--out no/such/run", "no/such is not a writable folder"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    result = run_bench(f"--device cpu {options}")
    assert result.exit_code == 2
    assert complaint in result.output
