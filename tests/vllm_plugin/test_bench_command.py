"""`tccl bench vllm`, up to where it needs vLLM. tests/with_vllm has the rest."""

import json
from dataclasses import replace
from importlib import metadata

import pytest
from typer.testing import CliRunner

from tccl.tools.bench.serving import Load
from tccl.tools.bench.vllm.measure import Round, summarize
from tccl.tools.bench.vllm.plan import STEP
from tccl.tools.bench.vllm.results import VllmResult
from tccl.tools.cli import app
from tccl.tools.harness.comparison import Finished
from tccl.tools.harness.machine import Gpu, read_machine
from tccl.tools.launch import LaunchError

RESULT = VllmResult("tccl", "conversation", 1024, 128, 1, 100.0, 1.0, 2.0, 7)
SPEEDS = {"tccl": {1: 100.0, 2: 800.0}, "default": {1: 100.0, 2: 200.0}}


def run_bench(*arguments):
    command = ["bench", "vllm", "[red]model", "--device=cpu", *arguments]
    return CliRunner().invoke(app, command, env={"COLUMNS": "200"})


def test_rounds_are_summarized():
    rounds = [Round([[5, 6, 7]] * 2, [[1, 2, 3], [1, 2, end]]) for end in (3, 4, 12)]
    result = summarize("tccl", Load("short", 8, 3), rounds, tccl_calls=30)
    assert (result.batch, result.tokens_per_s, result.tccl_calls) == (2, 6 / 4, 10)
    assert result.p50_ms == 1000
    assert result.spread == (6 / 3 - 6 / 12) / (6 / 4)
    assert 9000 < result.p99_ms < 10000


@pytest.mark.parametrize(
    ("ending", "status"), [(None, 0), (KeyboardInterrupt(), 130), (LaunchError("it broke"), 1)]
)
def test_results_are_compared_and_kept_however_it_ends(tmp_path, monkeypatch, ending, status):
    def launch(entry, *state, environment, receive, **options):
        _, (plan, backend), joins = entry.args
        assert not joins
        assert plan.options == ["--dtype", "a b"]
        assert environment["TCCL_VLLM"] == {"tccl": "1", "default": "0"}[backend]
        for batch, speed in SPEEDS[backend].items():
            tokens = [[1, 2, 3, len(backend)]] * batch
            result = replace(RESULT, backend=backend, batch=batch, tokens_per_s=speed)
            receive(Finished(batch, [(result, tokens)]))
        if ending and backend == "default":
            raise ending

    monkeypatch.setattr(metadata, "version", lambda name: "1.0")
    monkeypatch.setattr("tccl.tools.harness.comparison.launch", launch)
    result = run_bench(f"--out={tmp_path}/run", "--", "--dtype", "a b")
    assert result.exit_code == status, result.output
    assert "# [red]model;" in result.output
    assert result.output.count("75%") == 2
    assert "conversation: tccl has 2.00x (1.00 to 4.00) the speed of default" in result.output
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["format"], saved["version"]) == ("tccl bench vllm", 1)
    assert (saved["complete"], len(saved["results"])) == (not ending, 4)


def test_ranks_that_share_a_gpu_get_their_own_sms_and_are_labelled(tmp_path, monkeypatch):
    launched = {}

    def launch(entry, *state, ranks, device, environment, receive, **options):
        _, (plan, backend), _ = entry.args
        launched[backend] = environment
        assert (ranks, device) == (4, "cuda")
        assert 0 < plan.shared_cache_bytes < (80 << 30) / 4
        assert [batch for load, batch in plan.cases if load == STEP] == [2**n for n in range(8)]
        assert max(batch for load, batch in plan.cases if load != STEP) == 64
        receive(Finished(1, [(replace(RESULT, backend=backend, workload="step"), None)]))

    gpu = Gpu("H100", "", "9.0", 80 << 10, 80 << 10, None, None, None, None, 0, None, 0)
    machine = replace(read_machine(), gpus=[gpu])
    monkeypatch.setattr("tccl.tools.cli.bench_serving.read_machine", lambda: machine)
    monkeypatch.setattr("tccl.tools.cli.common.chosen_device", lambda device: "cuda")
    monkeypatch.setattr("tccl.tools.cli.common.checked_ranks", lambda ranks, device: 4)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("tccl.tools.harness.backends.usable_sms", lambda: 128)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda index: gpu.name)
    monkeypatch.setattr(metadata, "version", lambda name: "1.0")
    monkeypatch.setattr("tccl.tools.harness.comparison.launch", launch)
    result = run_bench(f"--out={tmp_path}/run")
    assert result.exit_code == 0, result.output
    assert "ranks share one GPU, each on its own SMs" in result.output
    assert "by the GPU's clock" in result.output
    with_plugin = {backend: each["TCCL_VLLM"] == "1" for backend, each in launched.items()}
    assert with_plugin == {
        "tccl": True,
        "tccl-unfused": True,
        "default": False,
        "nccl": False,
        "none": False,
    }
    assert {each["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] for each in launched.values()} == {"25"}
    CliRunner().invoke(app, ["report", f"{tmp_path}/run.json", f"--out={tmp_path}/r.md"])
    assert "figures say nothing about NVLink" in (tmp_path / "r.md").read_text()
    launched.clear()
    assert "sharded by expert" in run_bench("--experts").output
    assert list(launched) == ["tccl", "default"]


def test_it_says_that_vllm_is_missing(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution(f"no-{name}"))
    result = run_bench()
    assert result.exit_code == 1
    assert "vLLM is not installed" in result.output


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("--arms=nccl", "'nccl' is none of tccl, default"),
        ("--batches=0", "at least 1 sequence"),
        ("--workloads=chat", "'chat' is none of conversation"),
        ("--workloads=step", "'step' is none of conversation"),
        ("--experts", "it needs a GPU"),
        ("--ranks=1", "1 is not from 2"),
        ("--out=/no/such/run", "not a writable folder"),
    ],
)
def test_bad_input_is_refused(argument, complaint):
    result = run_bench(argument)
    assert result.exit_code == 2
    assert complaint in result.output
