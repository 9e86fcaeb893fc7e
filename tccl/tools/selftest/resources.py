"""What a rank holds, so that a soak can tell whether it grows."""

import contextlib
import ctypes
import gc
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

import tccl
from tccl.tools.harness.timing import synchronize

# Allocators hand out memory in large pieces, so that a little growth says nothing.
_SLACK = {"host MiB": 8, "GPU MiB": 8, "descriptors": 0, "threads": 0}
_RETIRING_S = 3


def _callback_workers() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            count += (task / "comm").read_text() == "tccl-callbacks\n"
    return count


def _await_spare_workers() -> None:
    """A busy host gets further workers for callbacks, which end after an idle second."""
    deadline = time.monotonic() + _RETIRING_S
    while _callback_workers() > 1 and time.monotonic() < deadline:
        time.sleep(0.05)


def held_resources(device: torch.device) -> dict[str, float]:
    """All ranks call this. GPU memory is the whole GPU's: MPS hides each process's share."""
    gc.collect()
    synchronize(device)
    torch.cuda.empty_cache()
    dist.barrier()
    time.sleep(0.2)  # Peers hear of freed memory in the background.
    _await_spare_workers()
    tccl.trim()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    held = {
        "host MiB": resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        held["GPU MiB"] = (total - free) / 2**20
    dist.barrier()
    return held


def leaks(growth: dict[str, float]) -> str:
    return ", ".join(f"{name} grew by {n:.4g}" for name, n in growth.items() if n > _SLACK[name])
