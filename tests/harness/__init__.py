"""Runs test bodies in rank processes, and checks collectives against a plain oracle.

@on_ranks(2, 4)
def test_sum(me):  # runs in every rank, on CPU and on CUDA, after init_process_group("tccl")
    check(me, Case("all_reduce", 1000))
"""

from harness.calls import Call, check, check_all, check_path
from harness.counters import counting, until_unstaged
from harness.forms import Case
from harness.marks import (
    cpu_only,
    cuda_only,
    each_allocator,
    each_engine,
    each_path,
    on_ranks,
    with_env,
)
from harness.steps import capture, eventually, within

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "Call",
    "Case",
    "capture",
    "check",
    "check_all",
    "check_path",
    "counting",
    "cpu_only",
    "cuda_only",
    "each_allocator",
    "each_engine",
    "each_path",
    "eventually",
    "on_ranks",
    "until_unstaged",
    "with_env",
    "within",
]
