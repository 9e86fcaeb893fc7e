"""vLLM's expert parallelism by `tccl.moe`, for `--worker-cls tccl.vllm.experts.Worker`."""

from typing import Any

import triton.language as tl
from torch import Tensor

from tccl import moe
from tccl.api import group_named
from tccl.vllm import optional
from tccl.vllm.adapter import Adapter, operator_group
from tccl.vllm.cuda import TcclCudaWorker
from tccl.vllm.expert_blocks import Blocks, cut_into_blocks
from tccl.vllm.hooks import overriding, relying_on_vllm

with relying_on_vllm():
    from vllm.distributed import get_ep_group
    from vllm.distributed.utils import get_distributed_timeout_or_none
    from vllm.forward_context import get_forward_context
    from vllm.logger import init_logger
    from vllm.model_executor.layers.fused_moe import modular_kernel
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl

_log = init_logger("vllm.tccl")


@overriding
class Experts(FusedMoEKernelModularImpl):
    """A layer's dispatch, GEMMs and combine. vLLM's sort before them and sum after are left out."""

    made = 0

    def __init__(self, prepare_finalize: Any, fused_experts: Any) -> None:
        if type(fused_experts) is not TritonExperts:
            raise _refusal(f"{type(fused_experts).__name__}, but only --moe-backend triton")
        if fused_experts.quant_dtype or fused_experts.weight_quant_dtype:
            raise _refusal("quantized experts")
        super().__init__(prepare_finalize, fused_experts)
        Experts.made += 1

    def apply(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        activation: Any = MoEActivation.SILU,
        global_num_experts: int = -1,
        expert_map: Tensor | None = None,
        apply_router_weight_on_input: bool = False,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """vLLM runs any shared experts by itself, since this cannot overlap them."""
        if apply_router_weight_on_input:
            raise _refusal("experts that weight their input")
        group, experts = group_named(operator_group(get_ep_group().unique_name)), self.fused_experts
        tokens = sum(get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank())
        top_k = topk_ids.shape[1]
        most = tokens * top_k
        rows, counts, route = moe.dispatch(hidden_states, topk_ids, global_num_experts, group, most)
        tuned_for = experts.quant_config.config_name(rows.dtype)
        tiles = try_get_optimal_moe_config(w1.shape, w2.shape, top_k, tuned_for, tokens)
        blocks = cut_into_blocks(counts, most, tiles["BLOCK_SIZE_M"])
        rows = _multiply(rows, w1, experts.w1_bias, blocks, tiles)
        activated = rows.new_empty(most, w2.shape[2])
        experts.activation(activation, activated, rows)
        outputs = _multiply(activated, w2, experts.w2_bias, blocks, tiles)
        return moe.combine(outputs, topk_weights, route)


def _multiply(
    rows: Tensor, weights: Tensor, bias: Tensor | None, blocks: Blocks, tiles: dict[str, int]
) -> Tensor:
    products = rows.new_empty(len(rows), 1, weights.shape[1])
    invoke_fused_moe_triton_kernel(
        rows,
        weights,
        products,
        A_scale=None,
        B_scale=None,
        topk_weights=None,
        sorted_token_ids=blocks.rows,
        expert_ids=blocks.experts,
        num_tokens_post_padded=blocks.used_rows,
        mul_routed_weight=False,
        top_k=1,
        config=tiles,
        compute_type=getattr(tl, str(rows.dtype).removeprefix("torch.")),
        use_fp8_w8a8=False,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
        B_bias=bias,
    )
    return products[:, 0]


def _refusal(what: str) -> ValueError:
    return ValueError(f"tccl: {__name__}.Worker does not serve {what}")


def _check_config(config: Any) -> None:
    parallel = config.parallel_config
    needs = {
        "TCCL_VLLM=1": optional.is_required(),
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "a data-parallel size above 1": parallel.data_parallel_size > 1,
        "a tensor-parallel size of 1": parallel.tensor_parallel_size == 1,
        "the default --all2all-backend": parallel.all2all_backend == "allgather_reducescatter",
        "linear --expert-placement-strategy": parallel.expert_placement_strategy == "linear",
        "a model without LoRA": config.lora_config is None,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ValueError(f"tccl: {__name__}.Worker needs {' and '.join(unmet)}")


class Worker(TcclCudaWorker):
    _serves_experts = True

    def load_model(self, *arguments: Any, **options: Any) -> None:
        with relying_on_vllm():
            _check_config(self.vllm_config)
        ep = get_ep_group()
        adapter = Adapter(ep.ranks, self.device, ep.unique_name, get_distributed_timeout_or_none())
        modular_kernel.FusedMoEKernelModularImpl = Experts
        super().load_model(*arguments, **options)
        if not Experts.made:
            raise _refusal("a model whose experts are not on --moe-backend triton")
        self._adapter = adapter  # Only now, or the model's fused AllReduces would go to it.
        if ep.rank_in_group == 0:
            _log.info("tccl is active: it serves the expert-parallel ranks %s", ep.ranks)
