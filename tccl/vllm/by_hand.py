"""Gives tccl's fused operator to models that fuse by hand, where no compiler pass sees it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tccl.vllm.adapter import FUSED_DTYPES, Adapter
from tccl.vllm.hooks import changed, relying_on_vllm

_HELPER = "fused_allreduce_rms_norm"
_PARAMETERS = ("hidden_states", "residual", "norm")


def serve_fused_calls(adapter: Adapter) -> None:
    """Call this once the model is loaded. The helper's home moves, and models import it by name."""
    for name, module in list(sys.modules.items()):
        helper = getattr(module, "__dict__", {}).get(_HELPER) if name.startswith("vllm.") else None
        if inspect.isfunction(helper):
            setattr(module, _HELPER, _on_tccl(getattr(helper, "stock", helper), adapter))


def _on_tccl(stock: Callable[..., Any], adapter: Adapter) -> Callable[..., Any]:
    with relying_on_vllm():
        from vllm.model_executor.layers.layernorm import RMSNorm

    if tuple(inspect.signature(stock).parameters) != _PARAMETERS:
        raise changed(f"{_HELPER} does not take ({', '.join(_PARAMETERS)})")

    def helper(hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        plain = type(norm) is RMSNorm and norm.variance_size_override is None
        if plain and residual is not None and _suits(hidden_states, residual, norm.weight):
            eps = norm.variance_epsilon
            return adapter.all_reduce_add_rms_norm(hidden_states, residual, norm.weight.data, eps)
        return stock(hidden_states, residual, norm)  # Its AllReduce is tccl's too.

    vars(helper)["stock"] = stock  # for the process's next engine
    return helper


def _suits(x: Tensor, residual: Tensor, weight: Tensor) -> bool:
    return (
        x.dtype in FUSED_DTYPES
        and x.dtype == residual.dtype == weight.dtype
        and x.device == weight.device
        and x.shape == residual.shape
    )
