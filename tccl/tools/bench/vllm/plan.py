"""What `tccl bench vllm` runs."""

import os
from dataclasses import dataclass

from tccl.tools.bench.serving import Load
from tccl.tools.harness.backends import cta_limit
from tccl.tools.launch import own_sms_variables
from tccl.vllm import VARIABLE

BACKENDS = {
    "cuda": ("tccl", "tccl-unfused", "default", "nccl", "none"),
    "cpu": ("tccl", "default"),
}
EXPERT_BACKENDS = ("tccl", "default")
# One decode step, by the GPU's clock. The tokens out leave time for all prompts to be read.
STEP = Load("step", 16, 32)
STEP_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_OTHER_ALL_REDUCES = (
    "VLLM_ALLREDUCE_USE_FLASHINFER",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC",
    "VLLM_ALLREDUCE_USE_SYMM_MEM",
    "VLLM_USE_NCCL_SYMM_MEM",
)


@dataclass(frozen=True)
class Plan:
    """`options` are words of vLLM's own command line."""

    model: str
    options: list[str]
    ranks: int
    device: str
    cases: list[tuple[Load, int]]  # with their batches
    rounds: int
    shared_cache_bytes: int | None = None  # each rank's KV cache, if ranks share a GPU
    experts: bool = False  # The ranks share out experts, and each has a batch of its own.

    @property
    def tensor_ranks(self) -> int:
        return 1 if self.experts else self.ranks


def is_tccl(backend: str) -> bool:
    return backend.startswith("tccl")


def variables_of(plan: Plan, backend: str) -> dict[str, str]:
    variables = {
        VARIABLE: str(int(is_tccl(backend))),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Greedy tokens need none, and it may be missing.
        "VLLM_HOST_IP": "127.0.0.1",
        # A batch then starts as one, and no process outlives the one that steps the engine.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        **dict.fromkeys(_OTHER_ALL_REDUCES if backend in ("nccl", "none") else (), "0"),
    }
    if plan.shared_cache_bytes:
        variables |= own_sms_variables(plan.ranks, plan.device) | {
            "NCCL_MAX_CTAS": str(cta_limit(plan.ranks, plan.device)),
            "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # It needs multicast between GPUs.
        }
    return variables
