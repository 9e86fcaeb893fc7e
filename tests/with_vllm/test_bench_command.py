"""`tccl bench vllm` on real engines."""

import json
import re
import sys

import pytest

from harness.scripts import run_script


@pytest.mark.timeout(900)
def test_both_backends_run_and_only_one_calls_tccl(tmp_path):
    command = [sys.executable, "-m", "tccl", "bench", "vllm", "distilbert/distilgpt2"]
    options = ["--batches=1,2", "--shorten=64", "--rounds=1", f"--out={tmp_path}/run"]
    engine = ["--enforce-eager", "--dtype=float32", "--kv-cache-memory-bytes=100000000"]
    output = run_script([*command, *options, "--", *engine], "cpu", timeout_s=800)
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    calls = [(result["arm"], result["tccl_calls"] > 0) for result in results]
    assert calls == 4 * [("tccl", True)] + 4 * [("default", False)]
    assert len(re.findall(r"^default .* 100% +-$", output, re.MULTILINE)) == 4
