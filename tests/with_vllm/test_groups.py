"""Collectives called through vLLM's own group coordinators."""

import contextlib
import os
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

from harness import cpu_only, on_ranks, with_env
from vllm_plugin.shapes import calls, check_even, check_uneven, part, total
from with_vllm.pretending import name_missing_kernels

pytestmark = [cpu_only, with_env(TCCL_VLLM="1")]


@contextlib.contextmanager
def vllm_groups(me, tensor_ranks=2):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    name_missing_kernels()
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(me.size, me.rank, "env://", me.rank, "gloo")
        distributed.initialize_model_parallel(tensor_ranks, me.size // tensor_ranks)
        yield distributed.get_tp_group(), distributed.get_pp_group()
        me.meet()
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.mark.parametrize("communicator", ["cpu.TcclCpuCommunicator", "cuda.TcclCudaCommunicator"])
@on_ranks(4, init=False, timeout_s=280)
def test_tensor_parallel_calls_reach_tccl_and_others_do_not(me, communicator):
    from vllm.platforms import current_platform

    # The CUDA class runs here too, on CPU tensors and without its NCCL.
    os.environ["VLLM_DISABLE_PYNCCL"] = "1"
    with pytest.MonkeyPatch.context() as patch:
        name = f"tccl.vllm.{communicator}"
        patch.setattr(current_platform, "get_device_communicator_cls", lambda: name)
        with vllm_groups(me) as (tp, pp):
            check_routing(me, tp, pp)


def check_routing(me, tp, pp):
    adapter, mine = tp.device_communicator.adapter, part(me, me.rank)
    before = calls(adapter.stats())
    made = check_even(me, tp.ranks, tp)
    made += check_uneven(me, tp.ranks, tp.all_gatherv, tp.reduce_scatterv)
    _, second = tp.all_gatherv([mine, mine.float()])
    assert torch.equal(second, torch.cat([part(me, rank) for rank in tp.ranks]).float())
    out = torch.empty_like(mine[:3])
    caller = tp if hasattr(tp, "reduce_scatterv_into_output") else tp.device_communicator
    assert caller.reduce_scatterv_into_output(mine, out, dim=0) is out
    assert torch.equal(out, total(me, tp.ranks).chunk(2)[tp.rank_in_group])

    assert pp.device_communicator.adapter is None
    assert torch.equal(pp.all_reduce(mine), total(me, pp.ranks))
    assert torch.equal(mine, part(me, me.rank))
    assert calls(adapter.stats()) == before + made + 3


@on_ranks(2, init=False, timeout_s=280)
def test_a_model_that_fuses_by_hand_gets_the_fused_operator(me):
    import vllm
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    from tccl.vllm.by_hand import serve_fused_calls

    # By its path, since a model's package loads the model's kernels.
    homes = ("common/ops/fused_allreduce_rms_norm.py", "deepseek_v32/nvidia/fused_ops.py")
    home = next(filter(Path.exists, (Path(vllm.__path__[0], "models", each) for each in homes)))
    model = sys.modules["vllm.models.by_hand"] = types.ModuleType("model")
    x, residual = part(me, me.rank, (64, 5)).float().T, part(me, 7, (5, 64)).float()
    with vllm_groups(me) as (tp, _):
        stock = model.fused_allreduce_rms_norm = runpy.run_path(home)["fused_allreduce_rms_norm"]
        serve_fused_calls(tp.device_communicator.adapter)
        norms = [RMSNorm(64, 0.5), RMSNorm(64, var_hidden_size=32), GemmaRMSNorm(64)]
        for norm, fused in zip(norms, (True, False, False), strict=True):
            norm.weight.data = part(me, 8, (64,)).float()
            with torch.no_grad(), torch.profiler.profile() as profiler:
                results = model.fused_allreduce_rms_norm(x, residual, norm)
            called = {event.name for event in profiler.events() if event.name.startswith("tccl::")}
            assert called == {"tccl::all_reduce_add_rms_norm" if fused else "tccl::all_reduce"}
            torch.testing.assert_close(results, stock(x, residual, norm))


@on_ranks(2, init=False, timeout_s=280)
def test_a_pass_that_takes_a_collective_away_is_caught(me):
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
    from vllm.config import get_current_vllm_config
    from vllm.config.utils import Range

    from tccl.vllm.fusion import PassManager

    def reroute(graph):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.vllm.all_reduce.default)
        node.target = torch.ops._c10d_functional.all_reduce.default
        node.args, node.kwargs = (node.args[0], "sum", "0"), {}

    with vllm_groups(me) as (tp, _), pass_context(Range(1, 8)):
        graph = make_fx(lambda x: tp.all_reduce(x), tracing_mode="fake")(torch.ones(4)).graph
        manager = PassManager()
        manager.configure(get_current_vllm_config())
        manager(graph)
        manager.add(CallableInductorPass(reroute))
        with pytest.raises(RuntimeError, match=r"took 1 of .* added _c10d_functional.all_reduce"):
            manager(graph)


@on_ranks(2, init=False, timeout_s=280)
def test_the_fusion_pass_takes_just_what_the_operator_can_do(me):
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm.ir.ops import fused_add_rms_norm as add_norm

    from tccl.vllm.fusion import FusionPass

    def shared(x, residual, weight):
        summed = tp.all_reduce(x)
        return *add_norm(summed, residual, weight, 1e-6), summed

    cases = {
        "plain": lambda x, r, w: add_norm(tp.all_reduce(x), r, w, 1e-6),
        "no total": lambda x, r, w: add_norm(tp.all_reduce(x), r, w, epsilon=0.5)[0],
        "the sum is used again": shared,
        "no AllReduce": lambda x, r, w: add_norm(x, r, w, 1e-6),
        "no weight": lambda x, r, w: add_norm(tp.all_reduce(x), r, None, 1e-6),
        "a wider weight": lambda x, r, w: add_norm(tp.all_reduce(x), r, w.float(), 1e-6),
        "a broadcast residual": lambda x, r, w: add_norm(tp.all_reduce(x), r[:1], w, 1e-6),
        "part of the variance": lambda x, r, w: add_norm(tp.all_reduce(x), r, w, 1e-6, 32),
    }
    inputs = part(me, me.rank, (5, 64)), part(me, 7, (5, 64)), part(me, 8, (64,))
    fused = set()
    with vllm_groups(me) as (tp, _):
        for name, function in cases.items():
            module = make_fx(function, tracing_mode="symbolic")(*inputs)
            FusionPass(None)(module.graph)
            module.recompile()
            torch.testing.assert_close(module(*inputs), function(*inputs))
            if "tccl.all_reduce_add_rms_norm" in module.code:
                assert "vllm" not in module.code
                fused.add(name)
    assert fused == {"plain", "no total"}
