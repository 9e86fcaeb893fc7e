"""Runs a whole engine at 2 ranks, and prints what came of it as JSON: MODEL OPTIONS [STEP...]."""

import json
import os
import sys
from unittest import mock

PROMPTS = [[464, 314, 286, 488, 318], [740, 240, 257, 640, 11, 612, 373]]
NEW_TOKENS = 12


def fuse_as_on_cuda():
    """vLLM's CPU platform turns off the compiler that runs the passes. This leaves it on."""
    from vllm.config import CompilationMode
    from vllm.platforms import current_platform

    platform = type(current_platform)
    adjust = platform.check_and_update_config

    def keep_compiler(config):
        adjust(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.compile_sizes = []
        config.compilation_config.pass_config.fuse_allreduce_rms = True

    platform.check_and_update_config = staticmethod(keep_compiler)


def show_the_passes_cuda():
    """From 0.36 on, vLLM makes the pass that tccl's stands in for only on CUDA."""
    from vllm.compilation.passes import pass_manager as passes

    passes.current_platform = mock.Mock(wraps=passes.current_platform, is_cuda=lambda: True)


def count_fused_calls(worker):
    from torch.profiler import profile

    with profile() as profiler:
        worker.execute_dummy_batch()
    return sum(event.name == "tccl::all_reduce_add_rms_norm" for event in profiler.events())


def fail_unnoticed(worker):
    """As a replayed graph would: the call fails, and nothing raises."""
    import contextlib

    import torch
    from vllm.distributed import get_tp_group

    with contextlib.suppress(torch.distributed.DistBackendError):
        get_tp_group().all_reduce(torch.ones(1 + worker.rank))
    worker.model_runner.execute_model = lambda *arguments, **options: None


def main(model, options, *steps):
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # for the functions above
    from vllm import LLM, SamplingParams

    if "fuse" in steps:
        fuse_as_on_cuda()
    llm = LLM(
        model,
        **{
            "tensor_parallel_size": 2,
            "dtype": "float32",
            "max_model_len": 64,
            "max_num_seqs": 2,
            "kv_cache_memory_bytes": 64 << 20,
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "kernel_config": {"enable_jit_warmup": False},
        }
        | json.loads(options),
    )

    def generate():
        greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], greedy)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def calls():
        if "TCCL_VLLM" not in os.environ:
            return 0
        return sum(path["calls"] for path in llm.collective_rpc("tccl_stats")[0]["paths"].values())

    before = calls()
    facts = {"tokens": generate(), "calls": calls() - before}
    if "fuse" in steps:
        facts["fused"] = llm.collective_rpc(count_fused_calls)
    if "sleep" in steps:
        asleep = lambda worker: worker._adapter._asleep  # noqa: E731
        llm.collective_rpc("sleep")
        facts["asleep"] = llm.collective_rpc(asleep)
        for tag in ("weights", "kv_cache"):
            llm.collective_rpc("wake_up", args=([tag],))
        facts["asleep"] += llm.collective_rpc(asleep)
        facts["tokens_after_sleep"] = generate()
    if "fail" in steps:
        llm.collective_rpc(fail_unnoticed)
        try:
            generate()
        except RuntimeError as error:
            facts["error"] = str(error)
    print("FACTS", json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
elif __name__ == "__mp_main__" and "fuse" in sys.argv:  # in a worker
    show_the_passes_cuda()
