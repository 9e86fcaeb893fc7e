"""Models for whole engines."""

import torch


def save_small_qwen(folder):
    """Two Qwen3 layers of random weights, which compile quickly."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    model = Qwen3ForCausalLM(
        Qwen3Config(num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    )
    for name, weight in model.named_parameters():
        if "norm" in name:  # They start as ones, which would hide a mix-up.
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.save_pretrained(folder)
    return folder
