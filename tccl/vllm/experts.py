"""vLLM's expert parallelism by `tccl.moe`, for `--worker-cls tccl.vllm.experts.Worker`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from tccl import moe
from tccl.api import group_named
from tccl.vllm import optional
from tccl.vllm.adapter import Adapter, operator_group
from tccl.vllm.cuda import TcclCudaWorker
from tccl.vllm.expert_rows import label_rows
from tccl.vllm.hooks import changed, overriding, relying_on_vllm

with relying_on_vllm():
    from vllm.distributed import get_ep_group
    from vllm.distributed.utils import get_distributed_timeout_or_none
    from vllm.forward_context import get_forward_context
    from vllm.logger import init_logger
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
    from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import (
        MoEPrepareAndFinalizeNaiveDPEPModular,
    )

_log = init_logger("vllm.tccl")
_FACTORY = "make_moe_prepare_and_finalize_naive_dp_ep"


@overriding
class Dispatcher(MoEPrepareAndFinalizeNaiveDPEPModular):
    """Gives a layer's experts each row as a token with one choice and a weight of one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(num_dispatchers=group.size())
        self._group = group

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Tensor, None, None, Tensor, Tensor]:
        if quant_config.quant_dtype is not None or apply_router_weight_on_input:
            raise _refusal("experts that quantize or weight their input")
        tokens = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
        most = sum(tokens) * topk_ids.shape[1]
        rows, counts, route = moe.dispatch(a1, topk_ids, num_experts, self._group, most)
        self._pending = topk_weights, route
        ids, ones = topk_ids.new_empty(most, 1), topk_weights.new_empty(most, 1)
        label_rows(counts, self._group.rank() * len(counts), num_experts, ids, ones)
        return rows, None, None, ids, ones

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        weights, route = self._pending
        del self._pending
        if not isinstance(
            weight_and_reduce_impl,
            reductions.TopKWeightAndReduceNoOP | reductions.TopKWeightAndReduceDelegate,
        ):
            raise _refusal(f"experts whose results need {type(weight_and_reduce_impl).__name__}")
        # Reduced or not, a row with one choice and a weight of one is its expert's output.
        output.copy_(moe.combine(fused_expert_output.view(route.rows, -1), weights, route))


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
            getattr(all2all_utils, _FACTORY)
        ep, made = get_ep_group(), []
        adapter = Adapter(ep.ranks, self.device, ep.unique_name, get_distributed_timeout_or_none())

        def make_dispatcher(use_monolithic: bool, **others: Any) -> Dispatcher:
            if use_monolithic:
                raise _refusal("experts that do their own routing")
            made.append(Dispatcher(group_named(operator_group(ep.unique_name))))
            return made[-1]

        setattr(all2all_utils, _FACTORY, make_dispatcher)
        super().load_model(*arguments, **options)
        if not made:
            raise changed(f"no layer of this model called {_FACTORY}")
        self._adapter = adapter  # Only now, or the model's fused AllReduces would go to it.
        if ep.rank_in_group == 0:
            _log.info("tccl is active: it serves the expert-parallel ranks %s", ep.ranks)
