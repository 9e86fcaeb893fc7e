"""Starts one backend's vLLM engine. Importing this needs vLLM, and the backend's variables."""

import os
import socket
from typing import Any

import torch
from vllm import EngineArgs, LLMEngine
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tccl.tools.bench.vllm.plan import Plan, is_tccl
from tccl.tools.launch import Rank


def engine_arguments(plan: Plan, backend: str) -> Any:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM", usage="see vllm serve -h"))
    parser.set_defaults(
        model=plan.model,
        tensor_parallel_size=plan.tensor_ranks,
        max_model_len=max(load.input_tokens + load.output_tokens for load, _ in plan.cases),
        max_num_seqs=max(batch for _, batch in plan.cases),
        enable_prefix_caching=False,  # Rounds repeat their prompts.
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )
    if plan.shared_cache_bytes:  # Each rank would measure the others' memory as its own.
        parser.set_defaults(
            kv_cache_memory_bytes=plan.shared_cache_bytes, gpu_memory_utilization=0.01
        )
    if plan.experts:
        parser.set_defaults(data_parallel_size=plan.ranks, enable_expert_parallel=True)
    arguments = EngineArgs.from_cli_args(parser.parse_args(plan.options))
    if (arguments.model, arguments.tensor_parallel_size) != (plan.model, plan.tensor_ranks):
        raise ValueError("give the model and --ranks to tccl, and not after --")
    if plan.device == "cuda":
        arguments.distributed_executor_backend = "external_launcher"
    if backend in ("nccl", "none"):
        arguments.disable_custom_all_reduce = True
    if backend in ("nccl", "none", "tccl-unfused"):
        arguments.compilation_config.pass_config.fuse_allreduce_rms = False
    if plan.experts and is_tccl(backend):
        arguments.worker_cls = "tccl.vllm.experts.Worker"
    return arguments


def start_engine(plan: Plan, backend: str, rank: Rank) -> Any:
    if current_platform.device_type != plan.device:
        raise ValueError(f"this vLLM has no {plan.device} platform here; see --device")
    if is_tccl(backend) and not type(current_platform).__module__.startswith("tccl."):
        raise ValueError("vLLM did not load tccl's plugin: install tccl beside it")
    if plan.device == "cuda":
        _act_as_launcher(rank)
    if plan.shared_cache_bytes:
        _allow_shared_gpu()
    if backend == "none":
        _leave_out_communication()
    return LLMEngine.from_engine_args(engine_arguments(plan, backend))


def label_of(plan: Plan, backend: str) -> str:
    """With FlashInfer, vLLM fuses its AllReduce and norm. A baseline without it is a weaker one."""
    if backend != "default" or plan.device != "cuda" or plan.experts:
        return backend
    from vllm.utils.flashinfer import has_flashinfer

    return backend if has_flashinfer() else "vLLM without FlashInfer"


def _act_as_launcher(rank: Rank) -> None:
    if rank.index == 0:
        with socket.create_server(("127.0.0.1", 0)) as free:
            rank.store.set("port", str(free.getsockname()[1]))
    os.environ.update(
        RANK=str(rank.index),
        LOCAL_RANK=str(rank.device.index),
        WORLD_SIZE=str(rank.count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=rank.store.get("port").decode(),
    )


def _allow_shared_gpu() -> None:
    """vLLM turns its own kernel off unless it finds a link between each two ranks' GPUs."""
    from vllm.distributed.device_communicators import custom_all_reduce

    def linked(*arguments: object) -> bool:
        return True

    custom_all_reduce._can_p2p = linked
    current_platform.is_fully_connected = linked


def _leave_out_communication() -> None:
    """Local copies stand in, since vLLM's collectives return new tensors."""
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    def all_reduce(self: Any, input_: torch.Tensor) -> torch.Tensor:
        return input_.clone()

    def all_gather(self: Any, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return torch.cat([input_] * self.world_size, dim)

    CudaCommunicator.all_reduce, CudaCommunicator.all_gather = all_reduce, all_gather
