"""compute-sanitizer finds no fault in any kernel. `make test-sanitizer` adds its slower tools."""

import os
import re
from pathlib import Path

import pytest

from harness import cuda_only
from harness.scripts import run_script, torchrun

SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=tccl"]
# tccl asks the driver what kind of memory it has met, and some of the answers are errors.
SANITIZER += ["--report-api-errors=no", "--target-processes=all", "--show-backtrace=device"]


@cuda_only
@pytest.mark.parametrize("tool", os.environ.get("SANITIZER_TOOLS", "memcheck").split())
def test_every_kernel(device, tool):
    job = torchrun(Path(__file__).parent / "jobs" / "every_kernel.py", 2, tool)
    output = run_script([*SANITIZER, f"--tool={tool}", *job], device, mps=False, timeout_s=200)
    assert "rank 0 ran channel direct one_shot staged tma_reduce two_shot" in output
    assert re.search(r"SUMMARY: 0 (errors|hazards)", output)
