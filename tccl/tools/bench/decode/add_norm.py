"""The residual add and RMSNorm that follow another library's AllReduce."""

import torch
from torch import Tensor


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the norm and the sum, rounded as in transformers. It overwrites `residual`."""
    total = residual.add_(x)
    return torch.rms_norm(total, weight.shape, eps=eps).mul_(weight), total
