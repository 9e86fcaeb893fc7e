"""One rank's share of a model: transformers' own class, with fewer heads and a thinner MLP."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from tccl.tools.bench.decode.attention import attend
from tccl.tools.bench.decode.source import ModelError, Source
from tccl.tools.bench.decode.split import shard_config, vocabulary_share

_ATTENTION, _HEAD = "tccl_decode", "lm_head.weight"
_SUMMED_BIASES = ("o_proj.bias", "down_proj.bias")


def load_shard(
    source: Source,
    rank: int,
    ranks: int,
    device: torch.device,
    dtype: torch.dtype,
    tick: Callable[[], None] = lambda: None,
) -> Any:
    """No rank holds the whole model at any time. `tick` is called after each tensor."""
    AttentionInterface.register(_ATTENTION, attend)
    model = _without_weights(shard_config(source.config, ranks))
    whole = dict(_without_weights(source.config).named_parameters())
    words = vocabulary_share(source.config.vocab_size, rank, ranks)
    for name, own in list(model.named_parameters()):
        shape = whole[name].shape
        part = (
            (words, slice(0, shape[1])) if name == _HEAD else _part(shape, own.shape, rank, ranks)
        )
        weight = torch.empty([cut.stop - cut.start for cut in part], dtype=dtype, device=device)
        if source.files is None:
            _randomize(weight, f"{name}{part}", source.config.initializer_range)
        else:
            weight.copy_(_read(source.files, name, shape, part))
        if rank and name.endswith(_SUMMED_BIASES):
            weight.zero_()
        _assign(model, name, weight)
        tick()
    if _HEAD not in whole:  # It is tied to the embedding.
        _assign(model, _HEAD, model.model.embed_tokens.weight[words])
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval()


def _without_weights(config: Any) -> Any:
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, attn_implementation=_ATTENTION)
    except Exception as error:  # Its layers check the rest of the configuration, in many variants.
        raise ModelError(f"transformers cannot build it: {error!r}") from error


def _part(whole: torch.Size, own: torch.Size, rank: int, ranks: int) -> tuple[slice, ...]:
    """Where there are fewer pieces than ranks, neighbours get the same."""
    starts = [
        rank * (total // size) // ranks * size for total, size in zip(whole, own, strict=True)
    ]
    return tuple(slice(start, start + size) for start, size in zip(starts, own, strict=True))


def _randomize(weight: Tensor, identity: str, deviation: float) -> None:
    """Ranks that hold the same part draw the same values."""
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(identity.encode()))
    weight.normal_(float("norm" in identity), deviation, generator=generator)


def _read(files: dict[str, Path], name: str, shape: torch.Size, part: tuple[slice, ...]) -> Any:
    if name not in files:
        raise ModelError(f"its weights lack {name}")
    with safe_open(files[name], "pt") as saved:
        tensor = saved.get_slice(name)
        if tensor.get_shape() != list(shape):
            found = f"{name} is {tensor.get_shape()} in {files[name]}"
            raise ModelError(f"{found}, but {list(shape)} by the configuration")
        return tensor[part]


def _assign(model: nn.Module, name: str, weight: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, nn.Parameter(weight, requires_grad=False))
