import csv
import json
import signal
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from tccl.tools.bench.sweep.plan import Plan
from tccl.tools.bench.sweep.results import SweepResult
from tccl.tools.cli import app
from tccl.tools.cli.common import parse_sizes
from tccl.tools.harness.machine import Gpu, Machine
from tccl.tools.harness.recorder import Recorder
from tccl.tools.harness.results import Absence
from tccl.tools.launch import environment_with, has_own_sms

GPU = Gpu("H100", "GPU-0", "9.0", 81559, 80000, 1980, 1980, 2619, 3352.0, 18, 478.1, 0)
MACHINE = Machine([GPU], {}, 16, False, {}, {})
ON_GPU = Plan(
    "cuda", ("nccl",), ("all_reduce",), (8,), ("bfloat16",), (True,), ("eager",), (4,), (8,), 5, ""
)


def run_bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", "--rounds", "1", *arguments])


def test_it_prints_saves_and_can_be_reported(tmp_path):
    options = "--collectives all_gather --sizes 4,1K --ranks 2,3 --places in,out"
    result = run_bench(*options.split(), "--arms=tccl,gloo,nccl", f"--out={tmp_path}/v1.0")
    assert result.exit_code == 0, result.output
    assert "algbw" in result.output
    assert "not measured: nccl for anything at 2 ranks: it is not measured on cpu" in result.output
    saved = json.loads((tmp_path / "v1.0.json").read_text())
    assert saved["complete"]
    assert "eager, after a fill; 2 ranks on CPU; times are the us that a call adds" in result.output
    assert {entry["after"] for entry in saved["results"]} == {"fill"}
    assert saved["machine"]["versions"]["torch"] == torch.__version__
    with (tmp_path / "v1.0.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(saved["results"]) == 12
    assert {(row["ranks"], row["bytes"]) for row in rows} == {
        ("2", "4"),
        ("2", "1024"),
        ("3", "1020"),
    }
    for row in rows:
        assert (row["wrong"], row["path"]) == ("0", "one_shot" if row["arm"] == "tccl" else "")
        assert 0 < float(row["p50_us"]) <= float(row["p99_us"])
        assert float(row["busbw"]) == pytest.approx(
            float(row["algbw"]) * (1 - 1 / int(row["ranks"]))
        )
    report = CliRunner().invoke(app, ["report", f"{tmp_path}/v1.0.json", f"--out={tmp_path}/r.md"])
    assert report.exit_code == 0, report.output
    assert "| all_gather | gloo |" in (tmp_path / "r.md").read_text()


def test_the_norm_is_timed_on_whole_rows_after_each_kind_of_kernel(tmp_path):
    options = "--norm-width 64 --sizes 100,300 --after fill,gemm,call --arms tccl-op,gloo"
    result = run_bench(*options.split(), f"--out={tmp_path}/run")
    assert result.exit_code == 0, result.output
    assert "all_reduce with add and norm of width 64" in result.output
    assert "gloo is left out: it has no add and norm" in result.output
    saved = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [(e["after"], e["bytes"], e["norm_width"], e["wrong"]) for e in saved] == [
        (after, 256, 64, 0) for after in ("fill", "gemm", "call")
    ]


@pytest.mark.parametrize(
    ("gpus", "ranks", "set_by_user", "share", "own"),
    [
        (1, 4, None, "25", True),
        (1, 6, None, "16.6", True),
        (2, 4, None, "50", True),
        (1, 4, "100", "100", False),
        (4, 4, None, None, False),
    ],
)
def test_ranks_that_share_a_gpu_get_their_own_sms(
    monkeypatch, tmp_path, gpus, ranks, set_by_user, share, own
):
    variable = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.delenv(variable, raising=False)
    if set_by_user:
        monkeypatch.setenv(variable, set_by_user)
    for job in replace(ON_GPU, ranks=(ranks,)).jobs(MACHINE, tmp_path):
        assert job.environment.get(variable) == share
    with environment_with(job.environment):
        assert has_own_sms(ranks, "cuda") == own


def test_an_interrupt_keeps_what_was_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("TCCL_TUNING", "/tuned.json")
    monkeypatch.setattr(Recorder, "_print", lambda *_: signal.raise_signal(signal.SIGINT))
    result = run_bench("--arms", "gloo", "--out", str(tmp_path / "run.json"))
    assert result.exit_code == 130
    saved = json.loads((tmp_path / "run.json").read_text())
    assert not saved["complete"]
    assert saved["machine"]["tuning_files"] == ["/tuned.json"]
    assert [entry["bytes"] for entry in saved["results"]] == [8]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--sizes 1X", "'1x' is not a size"),
        ("--sizes 1M..1K", "runs backwards"),
        ("--sizes 1", "none holds an element"),
        ("--collectives allreduce", "'allreduce' is none of"),
        ("--ranks 2,x", "'x' is not a whole number"),
        ("--modes graph", "'graph' is none of eager"),
        ("--after sleep", "'sleep' is none of fill, gemm, call"),
        ("--norm-width 64 --collectives all_gather", "'all_gather' is none of all_reduce"),
        ("--norm-width 64 --dtypes int8", "'int8' is none of"),
        ("--norm-width 8192 --sizes 1K", "none holds a row"),
        ("--ctas 8", "CPU tensors use no CTAs"),
        ("--out no/such/run", "no/such is not a writable folder"),
    ],
)
def test_a_bad_option_is_named(arguments, complaint):
    result = run_bench(*arguments.split())
    assert result.exit_code == 2
    assert complaint in result.output


def test_sizes_are_lists_and_ranges():
    assert parse_sizes("8GiB, 8..1k,100b", 8) == (8, 64, 100, 512, 1024, 8 << 30)


def test_sizes_that_do_not_fit_are_left_out_with_the_reason(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    asked = replace(ON_GPU, sizes=(8, 1 << 20, 8 << 30, 16 << 30), modes=("graph",))
    small, large, absence = asked.jobs(MACHINE, tmp_path)
    assert [job.cases for job in (small, large)] == [2, 1]
    reason = "it needs 68 GiB of memory, and 62.5 GiB can be used"
    assert absence == Absence("every arm", "16 GiB at 4 ranks", reason)


def test_eager_calls_run_without_the_tuning_log_and_still_name_their_algorithm(tmp_path):
    results = []
    for job in ON_GPU.jobs(MACHINE, tmp_path):
        [[sweep]] = job.arguments
        result = SweepResult("nccl", "all_reduce", 4, 8, sweep.mode, True, "bfloat16", 8, 11.0)
        assert ("NCCL_DEBUG" in job.environment) == (result.mode == "graph")
        in_graph = replace(result, path="RING/LL", ctas=1)
        results += job.amend([in_graph if result.mode == "graph" else result])
    assert [(r.mode, r.path, r.ctas) for r in results] == [("eager", "RING/LL", 1)]
