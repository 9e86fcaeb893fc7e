"""`tccl bench decode`."""

import json
import math
import sys

import pytest
from typer.testing import CliRunner

from decode.models import TINY
from tccl.tools.bench.decode.results import BACKENDS, MODES, UNFUSED, DecodeResult
from tccl.tools.bench.decode.source import ModelError
from tccl.tools.cli import app
from tccl.tools.harness.comparison import Finished
from tccl.tools.harness.results import Absence
from tccl.tools.launch import LaunchError

RESULT = DecodeResult("tccl", "eager", "conversation", 32, 4, 1, *[1.0] * 7, deviation=0.0)


def loaded(entry):
    return DecodeResult(backend=entry.pop("arm"), **entry)


def tccl(*arguments):
    """The exit status, and the output without the frame and line breaks of an error."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.replace("│", "").split())


def decode(model, *arguments):
    return tccl("bench", "decode", model, "--device=cpu", "--shorten=32", *arguments)


def test_it_prints_and_saves_every_case(tiny_model, tmp_path, device):
    backends = (*BACKENDS[device], UNFUSED)
    options = [f"--device={device}", f"--arms={','.join(backends)}", "--batches=1,3", "--rounds=1"]
    status, output = decode(tiny_model, *options, "--ranks=2", "--out", tmp_path / "v1.0")
    assert status == 0, output
    assert "# decode-heavy (16 in, 32 out), batch 3, eager" in output
    saved = json.loads((tmp_path / "v1.0.json").read_text())
    assert (saved["format"], saved["version"]) == ("tccl bench decode", 1)
    assert (saved["complete"], saved["random_weights"]) == (True, False)
    # Older NCCLs refuse ranks that share a GPU.
    absent = {absence["arm"] for absence in saved["absences"]}
    assert absent <= {"nccl", "nccl-torch"}
    results = [loaded(entry) for entry in saved["results"]]
    assert len(results) == 2 * 2 * len(MODES[device]) * (len(backends) - len(absent))
    for result in results:
        assert f"{result.backend} {result.tokens_per_s:.1f} {result.p50_ms:.3f}" in output
        assert result.deviation < (1e-4 if device == "cpu" else 0.1)
        assert 0 < result.p50_ms <= result.p99_ms
        gaps = result.output_tokens - 1
        rest_ms = 1e3 * result.batch * gaps / result.tokens_per_s
        assert rest_ms >= result.p99_ms
        assert result.end_to_end_tokens_per_s == pytest.approx(
            1e3 * result.batch * result.output_tokens / (result.first_token_ms + rest_ms)
        )
        step_us = 2 * TINY["num_hidden_layers"] * result.all_reduce_us
        assert result.ceiling_tokens_per_s == pytest.approx(1e6 * result.batch / step_us)


def ranks_that_report(monkeypatch, results, *messages, then=None):
    def launch(*arguments, receive, **settings):
        for message in (*messages, Finished("a case", results)):
            receive(message)
        if then:
            raise then

    monkeypatch.setattr("tccl.tools.harness.comparison.launch", launch)


@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [(KeyboardInterrupt(), 130, "INTERRUPTED"), (LaunchError("rank 1 died"), 1, "rank 1 died")],
)
def test_an_early_end_keeps_the_results(tiny_model, tmp_path, monkeypatch, ending, status, text):
    ranks_that_report(monkeypatch, [RESULT], Absence("gloo", "all", "[red]no"), then=ending)
    found, output = decode(f"{tiny_model}/config.json", "--layers=1", "--out", tmp_path / "run")
    assert found == status
    assert text in output
    assert "gloo is left out: [red]no" in output
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["complete"], saved["random_weights"]) == (False, True)
    assert saved["config"]["num_hidden_layers"] == 1
    assert [loaded(entry) for entry in saved["results"]] == [RESULT]


@pytest.mark.parametrize("deviation", [0.9, math.inf])
def test_wrong_logits_fail_the_run(tiny_model, monkeypatch, deviation):
    wrong = DecodeResult(
        **vars(RESULT) | {"backend": "gloo", "tokens_per_s": 0.5, "deviation": deviation}
    )
    ranks_that_report(monkeypatch, [RESULT, wrong])
    status, output = decode(tiny_model)
    assert status == 1
    assert "2.00x FAILED: the logits of gloo differ" in output


def test_a_fault_that_ranks_find_in_the_weights_is_named(tiny_model, monkeypatch):
    ranks_that_report(monkeypatch, [], ModelError("its weights lack a norm"))
    status, output = decode(tiny_model)
    assert status == 2
    assert "its weights lack a norm" in output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("{} --ranks 3", "these numbers of ranks can: 1, 2, 4, 6, 12"),
        ("{} --layers 3", "it has 2 layers, not 3"),
        ("{} --shorten 1", "1536 tokens is beyond its max_position_embeddings of 64"),
        ("{} --batches 1,0", "a batch has at least 1 sequence"),
        ("{} --batches 10000000000", "0 of its 2 layers fit"),
        ("{} --workloads chat", "'chat' is none of conversation, decode-heavy"),
        ("{} --modes graph", "'graph' is none of eager"),
        ("{} --arms nccl", "'nccl' is none of tccl, gloo"),
        ("{} --dtype float16,float32", "a run has only one"),
        ("{} --out no/such/run", "no/such is not a writable folder"),
        ("{0} --out {0}/config", "is the model's configuration"),
        ("{0}/config.json --out {0}/config", "is the model's configuration"),
        ("missing.json", "cannot read missing.json: No such file"),
        ("./no/such/folder", "./no/such/folder is no file or folder"),
    ],
)
def test_a_bad_option_is_named(tiny_model, arguments, complaint):
    status, output = decode(*(word.format(tiny_model) for word in arguments.split()))
    assert status == 2
    assert complaint in output


def test_options_before_the_subcommand_are_refused(tiny_model):
    status, output = tccl("bench", "--ranks", "2", "decode", tiny_model)
    assert status == 2
    assert "--ranks: options of decode go after its name" in output


def test_without_transformers_it_says_what_to_install(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, output = decode(tiny_model)
    assert status == 1
    assert "pip install --no-build-isolation '.[decode]'" in output
