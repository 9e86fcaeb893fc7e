"""Greedy decoding on one rank's share of a model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tccl.tools.bench.decode.attention import LayerCache
from tccl.tools.bench.decode.communicators import Communicator
from tccl.tools.bench.decode.source import check_length
from tccl.tools.bench.decode.split import vocabulary_share

PREFILL_TOKENS = 4096  # in one pass, unless a single prompt is longer
_CACHE_ALIGNMENT = 16  # cuBLAS has slower kernels for other lengths.


class Decoder:
    """`batch` sequences of equal length, which grow to at most `length` tokens.

    All that changes from step to step is in tensors, so a CUDA graph can replay `step`.
    """

    def __init__(self, model: Any, rank: int, ranks: int, batch: int, length: int) -> None:
        config, self._body, self._head = model.config, model.model, model.lm_head
        check_length(config, length)
        self._ranks, self._eps = ranks, config.rms_norm_eps
        self._first_word = vocabulary_share(config.vocab_size, rank, ranks).start
        layers, like = self._body.layers, self._head.weight
        # Each half of a layer ends with the norm that the next half begins with.
        next_norms = [*(layer.input_layernorm for layer in layers[1:]), self._body.norm]
        self._layers = [
            (layer.self_attn, layer.post_attention_layernorm.weight, layer.mlp, norm.weight)
            for layer, norm in zip(layers, next_norms, strict=True)
        ]

        capacity = math.ceil(length / _CACHE_ALIGNMENT) * _CACHE_ALIGNMENT
        self._tokens = torch.zeros(batch, capacity, dtype=torch.int64, device=like.device)
        self._position = self._tokens.new_zeros(1)  # of the newest token
        self._mask = like.new_zeros(1, 1, 1, capacity)
        positions = torch.arange(length, device=like.device)
        self._rotation = torch.stack(self._body.rotary_emb(like, positions[None]))
        shape = (batch, config.num_key_value_heads, capacity, config.head_dim)
        self._caches = [
            LayerCache(like.new_zeros(shape), like.new_zeros(shape), self._position) for _ in layers
        ]

    def sequences(self) -> Tensor:
        """The prompts and all that followed. This waits for the device."""
        return self._tokens[:, : int(self._position) + 1]

    @torch.inference_mode()
    def prefill(
        self, comm: Communicator, prompts: Tensor, tick: Callable[[], None] = lambda: None
    ) -> None:
        """Starts afresh, and adds the first token. `tick` is called after each pass."""
        batch, length = prompts.shape
        self._tokens[:, :length] = prompts
        self._position.fill_(length)
        self._mask.fill_(-math.inf)[..., :length] = 0
        at_once = max(PREFILL_TOKENS // length, 1)
        for rows in (slice(first, first + at_once) for first in range(0, batch, at_once)):
            caches = [LayerCache(c.keys[rows], c.values[rows], None) for c in self._caches]
            logits = self._logits(comm, prompts[rows], self._rotation[:, :, :length], None, caches)
            self._tokens[rows, length] = self._likeliest(comm, logits)
            tick()

    @torch.inference_mode()
    def step(self, comm: Communicator) -> Tensor:
        """Adds a token to each sequence. Returns the logits of this rank's words."""
        position = self._position
        self._mask.index_fill_(3, position, 0)
        newest = self._tokens.index_select(1, position)
        rotation = self._rotation.index_select(2, position)
        logits = self._logits(comm, newest, rotation, self._mask, self._caches)
        self._tokens.index_copy_(1, position.add_(1), self._likeliest(comm, logits)[:, None])
        return logits

    def replace_newest(self, tokens: Tensor) -> None:
        self._tokens.index_copy_(1, self._position, tokens[:, None])

    def _logits(
        self,
        comm: Communicator,
        tokens: Tensor,
        rotation: Tensor,
        mask: Tensor | None,
        caches: list[LayerCache],
    ) -> Tensor:
        join, eps, cos_sin = comm.all_reduce_add_rms_norm, self._eps, rotation.unbind()
        residual = self._body.embed_tokens(tokens)
        normed = self._body.layers[0].input_layernorm(residual)
        for (attention, mlp_norm, mlp, next_norm), cache in zip(self._layers, caches, strict=True):
            attended, _ = attention(normed, cos_sin, mask, layer_cache=cache)
            normed, residual = join(attended, residual, mlp_norm, eps)
            normed, residual = join(mlp(normed), residual, next_norm, eps)
        logits: Tensor = self._head(normed[:, -1])
        return logits

    def _likeliest(self, comm: Communicator, logits: Tensor) -> Tensor:
        """Each rank offers its best word, so that the logits need not travel."""
        scores, words = logits.max(dim=1)
        offer = torch.stack((scores.double(), (words + self._first_word).double()))
        offers = offer.new_empty(self._ranks, *offer.shape)
        comm.all_gather(offers.view(-1), offer.view(-1))
        winners = offers[:, 0].argmax(dim=0, keepdim=True)
        return offers[:, 1].gather(0, winners)[0].long()
