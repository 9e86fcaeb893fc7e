"""Expert parallelism, in an installed vLLM."""

import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from harness import cuda_only, on_ranks
from moe.layer import Layer, expert_function, same_bits
from vllm_plugin.test_engine_on_gpu import GRAPHS, NEW_TOKENS, TOKENS, run_engine, unsharded_tokens

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
    pytest.mark.timeout(600),
]
LAYERS = 2


@cuda_only
@on_ranks(2, timeout_s=200)
def test_the_dispatcher_gives_the_experts_their_rows(me):
    from tccl.vllm import experts

    me.meet()  # The import takes a while.
    layer = Layer(me, [5, 9], 256)
    x, ids, weights = map(layer.own, (layer.x, layer.ids.int(), layer.weights))
    dispatcher = experts.Dispatcher(torch.distributed.group.WORLD)
    sizes = SimpleNamespace(get_chunk_sizes_across_dp_rank=lambda: layer.tokens)
    context = SimpleNamespace(dp_metadata=sizes)
    arguments = x, weights, ids, layer.experts, None, False
    with mock.patch.object(experts, "get_forward_context", return_value=context):
        with pytest.raises(ValueError, match="does not serve experts that quantize"):
            dispatcher.prepare(*arguments, SimpleNamespace(quant_dtype=torch.float8_e4m3fn))
        rows, _, _, row_ids, ones = dispatcher.prepare(
            *arguments, SimpleNamespace(quant_dtype=None)
        )
    own = row_ids[:, 0] // layer.local == me.rank
    same_bits(row_ids[own, 0], layer.row_choices()[2].int())
    outputs = (expert_function(rows, row_ids[:, 0]) * ones.to(rows.dtype))[:, None]
    y, unreduced = torch.empty_like(x), experts.reductions.TopKWeightAndReduceDelegate()
    dispatcher.finalize(y, outputs, ones, row_ids, False, unreduced)
    same_bits(y, layer.part(layer.sums(layer.x, layer.weights)))


def save_small_mixture(folder):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "vocab_size": 1024}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    routing = {"num_experts": 8, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    config = Qwen3MoeConfig(
        num_hidden_layers=LAYERS, initializer_range=0.1, **sizes, **heads, **routing
    )
    Qwen3MoeForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"enforce_eager": True}, GRAPHS], ids=["eager", "graphs"])
def test_a_mixture_gives_its_greedy_tokens(options, tmp_path):
    model = save_small_mixture(tmp_path / "model")
    sharding = {
        "data_parallel_size": 2,
        "enable_expert_parallel": True,
        "worker_cls": "tccl.vllm.experts.Worker",
    }
    facts = run_engine(model, TOKENS, options | sharding | {"dtype": "float32"}, tmp_path)
    assert facts["tokens"] == unsharded_tokens(model, TOKENS)
    assert facts["calls"] >= NEW_TOKENS * 2 * LAYERS
