"""What the CUDA and CPU communicators share: a tensor-parallel group's calls go to the adapter."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from tccl.vllm import optional
from tccl.vllm.adapter import Adapter
from tccl.vllm.hooks import changed, in_later_releases, relying_on_vllm

with relying_on_vllm():
    from vllm.distributed.device_communicators.base_device_communicator import (
        DeviceCommunicatorBase,
    )
    from vllm.distributed.utils import get_distributed_timeout_or_none


def is_tensor_parallel(vllm_group: str) -> bool:
    return vllm_group.partition(":")[0] == "tp"


def _can_serve(options: dict[str, Any]) -> bool:
    ranks = dist.get_process_group_ranks(options["cpu_group"])
    if not (reason := optional.obstacle_in_group(ranks, options["device"])):
        return True
    optional.set_serving(False)
    if dist.get_rank() == 0:
        optional.say(reason)
    return False


class Routing(DeviceCommunicatorBase):
    """Goes before a platform's communicator, which keeps all other groups and calls."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if "unique_name" not in options:
            raise changed("a communicator is not given its group's unique_name")
        name = options.pop("unique_name")
        ours = is_tensor_parallel(name) and (optional.is_required() or _can_serve(options))
        # With "tp" anywhere in its name, the group would get vLLM's kernels and their memory.
        super().__init__(*arguments, unique_name="tccl" if ours else name, **options)
        self.unique_name = name
        timeout = get_distributed_timeout_or_none()
        self.adapter = Adapter(self.ranks, self.device, name, timeout) if ours else None

    def _server(self) -> Any:
        return self.adapter or super()

    def all_reduce(self, input_: Tensor) -> Any:
        return self._server().all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        return self._server().all_gather(input_, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        if not self.adapter:
            return super().all_gatherv(input_, dim, sizes)
        if isinstance(input_, Tensor):
            return self.adapter.all_gather(input_, dim, sizes)
        return [self.adapter.all_gather(tensor, dim, sizes) for tensor in input_]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        return self._server().reduce_scatter(input_, dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        if not self.adapter:
            return super().reduce_scatterv(input_, dim, sizes)
        return self.adapter.reduce_scatter(input_, dim, sizes)

    @in_later_releases
    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Any:
        if not self.adapter:
            return super().reduce_scatterv_into_output(input_, output, dim, sizes)
        return self.adapter.reduce_scatter(input_, dim, sizes, output)

    def destroy(self) -> None:
        if self.adapter:
            self.adapter.close()
            self.adapter = None
        super().destroy()
