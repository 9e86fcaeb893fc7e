"""What is to be measured, and whether it fits in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tccl.tools.bench.decode.decoder import PREFILL_TOKENS
from tccl.tools.bench.decode.results import Case
from tccl.tools.bench.decode.source import ModelError, Source, check_length
from tccl.tools.bench.decode.split import shard_config
from tccl.tools.harness.machine import Machine
from tccl.tools.harness.results import size_text
from tccl.tools.launch import ranks_per_gpu

ALL_REDUCES = {"cuda": 100, "cpu": 10}  # in a sample for the ceiling
_USABLE_MEMORY = 0.9
_RANK_BYTES = {"cuda": 2 << 30, "cpu": 1 << 29}  # its context, libraries and their workspaces


@dataclass(frozen=True)
class Footprint:
    """An estimate for the ranks that share one memory, in bytes."""

    fixed: int
    layer: int
    usable: int

    def most_layers(self) -> int:
        return max((self.usable - self.fixed) // self.layer, 0)


@dataclass(frozen=True)
class Plan:
    source: Source
    dtype: str
    backends: Sequence[str]
    cases: Sequence[Case]
    rounds: int

    def check(self, ranks: int, device: str, machine: Machine) -> None:
        """Raises ModelError if the ranks could not run it."""
        layers = self.source.config.num_hidden_layers
        check_length(self.source.config, max(case.length for case in self.cases))
        need = self.footprint(ranks, device, machine)
        if layers > need.most_layers():
            raise ModelError(
                f"it needs about {size_text(need.fixed + layers * need.layer)} of memory, and "
                f"{size_text(need.usable)} can be used: {need.most_layers()} of its {layers} "
                "layers fit. Lower --layers or --batches"
            )

    def footprint(self, ranks: int, device: str, machine: Machine) -> Footprint:
        config, itemsize = self.source.config, getattr(torch, self.dtype).itemsize
        shard, width = shard_config(config, ranks), config.hidden_size
        batch, length = max(c.batch for c in self.cases), max(c.length for c in self.cases)
        queries = shard.num_attention_heads * shard.head_dim
        keys = shard.num_key_value_heads * shard.head_dim
        weights = width * (2 * queries + 2 * keys + 3 * shard.intermediate_size)
        cache = 2 * keys * batch * length
        tables = config.vocab_size * width * (1 if config.tie_word_embeddings else 1 + 1 / ranks)
        passing = min(batch * length, max(PREFILL_TOKENS, length))
        activations = passing * (8 * width + 4 * shard.intermediate_size)
        activations += batch * (
            ALL_REDUCES[device] * width + len(self.backends) * config.vocab_size
        )
        sharers = ranks_per_gpu(ranks) if device == "cuda" else ranks
        free = machine.room_bytes(ranks, device)
        fixed = int(itemsize * (tables + activations)) + _RANK_BYTES[device]
        layer = itemsize * (weights + cache)
        return Footprint(sharers * fixed, sharers * layer, int(_USABLE_MEMORY * free))
