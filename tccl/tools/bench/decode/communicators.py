"""The collectives of a decode step, by each library that can be measured."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tccl import ops
from tccl.tools.bench.decode.add_norm import add_rms_norm
from tccl.tools.bench.decode.results import UNFUSED
from tccl.tools.harness.backends import Backend, NcclBackend, connect_backends
from tccl.tools.harness.collectives import Call, RankView, torch_call
from tccl.tools.harness.comparison import Comparison
from tccl.tools.harness.workload import Shape


class Communicator:
    """Spans all ranks. Any call may overwrite its inputs, whichever is faster for the library."""

    tccl_groups: Sequence[Any] = ()

    def __init__(self, device: torch.device) -> None:
        self._view = RankView(dist.get_rank(), dist.get_world_size())
        self._add_rms_norm = add_rms_norm
        if device.type == "cuda":  # Only CUDA builds of torch bring Triton.
            from tccl.tools.bench.decode import add_norm_kernel

            self._add_rms_norm = add_norm_kernel.add_rms_norm

    def _bind(self, collective: str, source: Tensor, target: Tensor) -> Call:
        raise NotImplementedError

    def all_reduce(self, x: Tensor) -> Tensor:
        self._bind("all_reduce", x, x)()
        return x

    def all_gather(self, target: Tensor, source: Tensor) -> None:
        self._bind("all_gather", source, target)()

    def all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self._add_rms_norm(self.all_reduce(x), residual, weight, eps)


class UnfusedTcclCommunicator(Communicator):
    def __init__(self, device: torch.device, group: Any) -> None:
        super().__init__(device)
        self._group, self.tccl_groups = group, [group]

    def _bind(self, collective: str, source: Tensor, target: Tensor) -> Call:
        return torch_call(collective, self._view, source, target, self._group)

    def all_reduce(self, x: Tensor) -> Tensor:
        return ops.all_reduce(x, self._group)


class TcclCommunicator(UnfusedTcclCommunicator):
    def all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return ops.all_reduce_add_rms_norm(x, residual, weight, eps, self._group)


class BackendCommunicator(Communicator):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.setup.device)
        self._backend = backend

    def _bind(self, collective: str, source: Tensor, target: Tensor) -> Call:
        return self._backend.bind(Shape(collective, source.numel()), self._view, source, target)


class NcclCommunicator(BackendCommunicator):
    """Binding through ctypes is slow, and the allocator hands out the same few addresses."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._bound: dict[tuple[object, ...], Call] = {}

    def _bind(self, collective: str, source: Tensor, target: Tensor) -> Call:
        key = (collective, source.data_ptr(), target.data_ptr(), source.numel(), source.dtype)
        if key not in self._bound:
            self._bound[key] = super()._bind(collective, source, target)
        return self._bound[key]


def communicator_over(backend: Backend) -> Communicator:
    if backend.tccl_groups:
        return TcclCommunicator(backend.setup.device, *backend.tccl_groups)
    kind = NcclCommunicator if isinstance(backend, NcclBackend) else BackendCommunicator
    return kind(backend)


def connect(comparison: Comparison, names: Sequence[str]) -> dict[str, Communicator]:
    """The backends that can run here. The others are reported, with the reason."""
    libraries = {n: "tccl" if n == UNFUSED else n for n in names if n not in comparison.dropped}
    backends = connect_backends(comparison, dict.fromkeys(libraries.values()))
    return {
        name: UnfusedTcclCommunicator(comparison.rank.device, *backends[library].tccl_groups)
        if name == UNFUSED
        else communicator_over(backends[library])
        for name, library in libraries.items()
        if library in backends
    }
