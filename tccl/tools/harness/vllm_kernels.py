"""vLLM's own AllReduce kernel, and the add and norm that follow it in a model."""

import contextlib
import os
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

MOST_BYTES = 32 << 20  # vLLM itself leaves calls of 8 MiB and more to other libraries.
WITHOUT_FLASHINFER = "vLLM without FlashInfer"


def installed() -> bool:
    return find_spec("vllm") is not None


def norm_label() -> str:
    """With FlashInfer, vLLM can fuse the two steps that are timed here."""
    return "vLLM, unfused" if find_spec("flashinfer") else WITHOUT_FLASHINFER


def load() -> Any:
    """The kernel's module. Importing it also registers vLLM's operators."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # It logs each capture.
    try:
        from vllm.distributed.device_communicators import custom_all_reduce
    except ImportError as error:
        raise RuntimeError(f"vLLM cannot be imported: {error}") from error
    return custom_all_reduce


def connect(module: Any, device: torch.device, shared_gpu: bool) -> Any:
    """A communicator over the default group."""
    with contextlib.ExitStack() as patches:
        if shared_gpu:  # vLLM looks for links between the ranks' GPUs, and there is just one.
            for owner, name in (
                (module, "_can_p2p"),
                (module.current_platform, "is_fully_connected"),
            ):
                patches.enter_context(mock.patch.object(owner, name, return_value=True))
        # Its limit is exclusive.
        communicator = module.CustomAllreduce(dist.group.WORLD, device, max_size=MOST_BYTES + 256)
    if communicator.disabled:
        raise RuntimeError("vLLM does not use its kernel on these GPUs, or at this rank count")
    return communicator
