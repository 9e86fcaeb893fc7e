"""compute-sanitizer finds no bad access in any kernel."""

from pathlib import Path

from harness import cuda_only
from harness.scripts import run_script, torchrun

MEMCHECK = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", "--kernel-name=kns=tccl"]
# tccl asks the driver what kind of memory it has met, and some of the answers are errors.
MEMCHECK += ["--report-api-errors=no", "--target-processes=all", "--show-backtrace=device"]


@cuda_only
def test_memcheck(device):
    job = torchrun(Path(__file__).parent / "jobs" / "every_kernel.py", 2)
    output = run_script([*MEMCHECK, *job], device, mps=False, timeout_s=200)
    assert "rank 0 ran channel direct one_shot staged tma_reduce two_shot" in output
    assert "ERROR SUMMARY: 0 errors" in output
