"""Expert parallelism, in an installed vLLM."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from vllm_plugin.test_engine_on_gpu import GRAPHS, NEW_TOKENS, TOKENS, run_engine, unsharded_tokens

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
    pytest.mark.timeout(600),
]
LAYERS = 2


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


def test_other_experts_are_refused():
    from tccl.vllm import experts

    with pytest.raises(ValueError, match="does not serve object, but only --moe-backend triton"):
        experts.Experts(None, object())
    quantized = object.__new__(experts.TritonExperts)
    quantized.quant_config = SimpleNamespace(quant_dtype=None, weight_quant_dtype=torch.int8)
    with pytest.raises(ValueError, match="does not serve quantized experts"):
        experts.Experts(None, quantized)
