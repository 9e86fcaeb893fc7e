"""What `tccl bench vllm` runs."""

import os
from dataclasses import dataclass

from tccl.tools.bench.serving import Load
from tccl.vllm import VARIABLE

BACKENDS = {"cuda": ("tccl", "default", "nccl"), "cpu": ("tccl", "default")}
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
    loads: list[Load]
    batches: list[int]
    rounds: int


def variables_of(backend: str) -> dict[str, str]:
    return {
        VARIABLE: str(int(backend == "tccl")),
        # A batch then starts as one, and no process outlives the one that steps the engine.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        **dict.fromkeys(_OTHER_ALL_REDUCES if backend == "nccl" else (), "0"),
    }
