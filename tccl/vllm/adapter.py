"""A tensor-parallel group's collectives, in the shapes that vLLM uses. It imports no vLLM."""

import gc
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group

import tccl
import tccl.ops

FUSED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def operator_group(vllm_group: str) -> str:
    """The name under which tccl's operators find the adapter of a group of vLLM's.

    vLLM keeps compiled graphs on disk, and torch's own name for a group may differ in the next run.
    """
    return f"tccl/{vllm_group}"


class Adapter:
    """Owns a tccl group. `ranks` are global, and only they construct it."""

    def __init__(
        self,
        ranks: Sequence[int],
        device: torch.device,
        vllm_group: str,
        timeout: timedelta | None = None,
    ) -> None:
        self._group: Any = dist.new_group(
            list(ranks),
            timeout=timeout,
            backend="tccl",
            pg_options=tccl.Options(fallback="error"),  # vLLM's own kernels beat a group handed on.
            use_local_synchronization=True,
        )
        self._name = operator_group(vllm_group)
        self._asleep = False
        _register_process_group(self._name, self._group)  # type: ignore[arg-type]
        # The first call takes the workspace: now, before vLLM measures free memory or captures.
        self.all_reduce(torch.zeros(1, device=device)).item()
        tccl.check()

    def all_reduce(self, x: Tensor) -> Tensor:
        total: Tensor = torch.ops.tccl.all_reduce.default(x, self._name)
        # vLLM tells the compiler that the result has the strides of `empty_like`.
        return total if x.is_contiguous() else torch.empty_like(x).copy_(total)

    def all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        fused = torch.ops.tccl.all_reduce_add_rms_norm.default
        normed, total = fused(x, residual, weight, eps, self._name)
        return normed, total

    def all_gather(self, x: Tensor, dim: int, sizes: Sequence[int] | None = None) -> Tensor:
        """Join the ranks' tensors along `dim`, where rank r's has the length `sizes[r]`."""
        if sizes is None:
            stacked = x.new_empty(self._group.size(), *x.shape)
            dist.all_gather(list(stacked), x, self._group)
            dim = range(x.dim())[dim]
            return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous()
        mine = x.movedim(dim, 0)
        if len(mine) != self._own(sizes):
            raise ValueError(
                f"tccl: sizes are {list(sizes)}, but rank {self._group.rank()} has {len(mine)}"
            )
        joined = x.new_empty(sum(sizes), *mine.shape[1:])
        dist.all_gather(list(joined.split(list(sizes))), mine, self._group)
        return joined.movedim(0, dim).contiguous()

    def reduce_scatter(
        self, x: Tensor, dim: int, sizes: Sequence[int] | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Return this rank's part of the sum, which is cut along `dim` into `sizes` or evenly."""
        whole = x.movedim(dim, 0).contiguous()
        ranks = self._group.size()
        sizes = [len(whole) // ranks] * ranks if sizes is None else list(sizes)
        if sum(sizes) != len(whole):
            raise ValueError(f"tccl: a length of {len(whole)} cannot be cut into {sizes}")
        shape = (self._own(sizes), *whole.shape[1:])
        part = whole.new_empty(shape) if out is None else out.movedim(dim, 0)
        dist.reduce_scatter(part, list(whole.split(sizes)), group=self._group)
        return part.movedim(0, dim).contiguous() if out is None else out

    def _own(self, sizes: Sequence[int]) -> int:
        if len(sizes) != self._group.size():
            raise ValueError(f"tccl: sizes are {list(sizes)}, for {self._group.size()} ranks")
        return sizes[dist.get_rank(self._group)]

    def return_freed_memory(self) -> None:
        """Give CUDA back what any rank has freed, which stays taken while its peers map it."""
        gc.collect()
        torch.cuda.empty_cache()
        dist.barrier(self._group)  # All ranks have freed.
        tccl.trim()
        dist.barrier(self._group)  # All ranks have unmapped.

    def set_asleep(self, asleep: bool) -> None:
        """Give the workspace back, or take it again. vLLM may wake in several steps."""
        if asleep != self._asleep:
            (tccl.suspend if asleep else tccl.resume)(self._group)
            self._asleep = asleep

    def stats(self) -> dict[str, Any]:
        return tccl.stats(self._group)

    def close(self) -> None:
        _unregister_process_group(self._name)  # type: ignore[arg-type]
        dist.destroy_process_group(self._group)
