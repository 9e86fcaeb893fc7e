"""Starts one backend's vLLM engine. Importing this needs vLLM, and the backend's variables."""

from typing import Any

from vllm import EngineArgs, LLMEngine
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tccl.tools.bench.vllm.plan import Plan


def engine_arguments(plan: Plan, backend: str) -> Any:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM", usage="see vllm serve -h"))
    parser.set_defaults(
        model=plan.model,
        tensor_parallel_size=plan.ranks,
        max_model_len=max(load.input_tokens + load.output_tokens for load in plan.loads),
        max_num_seqs=max(plan.batches),
        enable_prefix_caching=False,  # Rounds repeat their prompts.
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )
    arguments = EngineArgs.from_cli_args(parser.parse_args(plan.options))
    if (arguments.model, arguments.tensor_parallel_size) != (plan.model, plan.ranks):
        raise ValueError("give the model and --ranks to tccl, and not after --")
    if backend == "nccl":
        arguments.disable_custom_all_reduce = True
        arguments.compilation_config.pass_config.fuse_allreduce_rms = False
    return arguments


def start_engine(plan: Plan, backend: str) -> Any:
    if current_platform.device_type != plan.device:
        raise ValueError(f"this vLLM has no {plan.device} platform here; see --device")
    if backend == "tccl" and not type(current_platform).__module__.startswith("tccl."):
        raise ValueError("vLLM did not load tccl's plugin: install tccl beside it")
    return LLMEngine.from_engine_args(engine_arguments(plan, backend))
