"""tccl's part in vLLM's compiler: the fused operator goes in, and no collective goes missing."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tccl.vllm.adapter import FUSED_DTYPES, operator_group
from tccl.vllm.communicator import is_tensor_parallel
from tccl.vllm.hooks import changed, overriding, relying_on_vllm

with relying_on_vllm():
    import vllm.ir.ops  # noqa: F401 (registers the norm)
    from vllm.compilation.passes import pass_manager
    from vllm.compilation.passes.inductor_pass import InductorPass
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.logger import init_logger

    _ALL_REDUCE = torch.ops.vllm.all_reduce.default
    _ALL_GATHER = torch.ops.vllm.all_gather.default
    _REDUCE_SCATTER = torch.ops.vllm.reduce_scatter.default
    _ADD_NORM = torch.ops.vllm_ir.fused_add_rms_norm.default

_FUSED = torch.ops.tccl.all_reduce_add_rms_norm.default
_log = init_logger("vllm.tccl")


def _arguments(node: Any, *names: str) -> list[Any]:
    """The operator's arguments, which must be exactly those named."""
    schema = node.target._schema
    if tuple(argument.name for argument in schema.arguments) != names:
        raise changed(f"the operator {schema} does not take ({', '.join(names)})")
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return [given.get(argument.name, argument.default_value) for argument in schema.arguments]


def _suits_fused_operator(x: Any, residual: Any, weight: Any) -> bool:
    return bool(
        x.dtype in FUSED_DTYPES
        and x.dtype == residual.dtype == weight.dtype
        and statically_known_true(sym_eq(x.shape, residual.shape))
        and statically_known_true(sym_eq(x.shape[-1:], weight.shape))
        and x.is_contiguous()  # Otherwise the rest of the graph counts on other strides.
        and residual.is_contiguous()
    )


def _fuse(norm: fx.Node) -> bool:
    names = ("x", "x_residual", "weight", "epsilon", "variance_size")
    total, residual, weight, eps, variance_size = _arguments(norm, *names)
    if total.target != _ALL_REDUCE or len(total.users) > 1 or total is residual:
        return False
    x, group = _arguments(total, "tensor", "group_name")
    if not is_tensor_parallel(group) or weight is None or variance_size is not None:
        return False
    if not _suits_fused_operator(*(node.meta["val"] for node in (x, residual, weight))):
        return False
    graph = norm.graph
    with graph.inserting_before(norm):
        fused = graph.call_function(_FUSED, (x, residual, weight, eps, operator_group(group)))
    fused.meta["val"] = norm.meta["val"]
    norm.replace_all_uses_with(fused)
    graph.erase_node(norm)
    graph.erase_node(total)
    return True


@overriding
class FusionPass(InductorPass):
    """Makes an AllReduce and the residual add and RMSNorm after it into one call."""

    def __init__(self, config: Any) -> None:
        """Takes what the pass that it stands in for takes."""

    def __call__(self, graph: fx.Graph) -> None:
        if sum(map(_fuse, graph.find_nodes(op="call_function", target=_ADD_NORM))):
            _log.info_once("tccl fuses AllReduce with the residual add and RMSNorm")

    def uuid(self) -> Any:
        return self.hash_source(FusionPass, _fuse, _suits_fused_operator)


def _calls_to_tccl(graph: fx.Graph) -> int:
    def reaches_tccl(node: fx.Node) -> bool:
        if node.target in (_ALL_REDUCE, _ALL_GATHER, _REDUCE_SCATTER):
            return is_tensor_parallel(str(node.kwargs.get("group_name") or node.args[-1]))
        return node.target in (_FUSED, torch.ops.tccl.all_reduce.default)

    return sum(reaches_tccl(node) for node in graph.nodes if node.users)


def _operators(graph: fx.Graph) -> set[str]:
    """Those that mutate their arguments are the first argument of a wrapper."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    called = [target for node in nodes for target in (node.target, *node.args[:1])]
    return {str(op) for op in called if isinstance(op, torch._ops.OpOverload)}


@overriding
class PassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        # Standing in under that name gives tccl's pass the same switch, and place in the order.
        stock = vars(pass_manager).get("AllReduceFusionPass")  # Only CUDA has one.
        pass_manager.AllReduceFusionPass = FusionPass
        try:
            super().configure(config)
        finally:
            pass_manager.AllReduceFusionPass = stock
        with relying_on_vllm():
            wanted = config.compilation_config.pass_config.fuse_allreduce_rms
            if wanted and not any(isinstance(step, FusionPass) for step in self.passes):
                raise changed("fuse_allreduce_rms no longer makes an AllReduceFusionPass")

    def __call__(self, graph: fx.Graph) -> None:
        calls, operators = _calls_to_tccl(graph), _operators(graph)
        super().__call__(graph)
        if (lost := calls - _calls_to_tccl(graph)) > 0:
            added = ", ".join(sorted(_operators(graph) - operators)) or "nothing"
            raise RuntimeError(
                f"tccl: a compiler pass took {lost} of a graph's {calls} tensor-parallel "
                f"collectives away from tccl. The passes added {added}. "
                "Turn that pass off, or unset TCCL_VLLM."
            )
