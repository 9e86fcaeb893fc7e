"""The kernels that run between the timed calls, as a model's do."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tccl.tools.harness.collectives import Call

# The weight's shape. On a GPU it has 64 MiB, which pushes all else out of the L2 cache.
_WEIGHT = {"cuda": (8192, 4096), "cpu": (256, 256)}
_TOKENS = 8


@functools.cache
def _gemm(device: torch.device) -> Call:
    generator = torch.Generator(device).manual_seed(0)
    weight = torch.empty(_WEIGHT[device.type], dtype=torch.bfloat16, device=device)
    x = weight.normal_(generator=generator)[:_TOKENS].clone()
    gemm = functools.partial(torch.mm, x, weight.T, out=x.new_empty(_TOKENS, len(weight)))
    gemm()  # cuBLAS sets itself up here, outside any capture.
    return gemm


def steps_before(after: str, source: Tensor) -> list[Call]:
    """What comes before a timed call whose input is `source`."""
    fill = functools.partial(source.fill_, 1)
    if after == "gemm":
        return [_gemm(source.device), fill]
    return [fill] if after == "fill" else []


def invert(source: Tensor) -> Tensor:
    """Stands in for the fill when results are checked: a call that reads early gets wrong bits."""
    return source.view(torch.uint8).bitwise_not_()


def woven(before: Sequence[Sequence[Call]], calls: Sequence[Call]) -> list[Call]:
    return [step for steps, call in zip(before, calls, strict=True) for step in (*steps, call)]
