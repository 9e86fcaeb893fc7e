"""The communicator and the worker of the CUDA platform."""

import contextlib
from typing import Any

from tccl.vllm.communicator import Routing
from tccl.vllm.hooks import changed, followed_by, overriding, relying_on_vllm
from tccl.vllm.worker import Supervising

with relying_on_vllm():
    from vllm.distributed.device_communicators import flashinfer_all_reduce
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.v1.worker.gpu_worker import Worker

_STOCK_ALL_REDUCES = ("ca_comm", "symm_mem_comm", "fi_ar_comm", "fi_pcie_ipc_ar_comm")


@overriding
class TcclCudaCommunicator(Routing, CudaCommunicator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not self.adapter:
            return
        # Some models call these directly, and ask the group only if there are none.
        if made := [name for name in _STOCK_ALL_REDUCES if getattr(self, name, None) is not None]:
            raise changed(f"CudaCommunicator made {', '.join(made)} beside tccl")
        _deny_flashinfer_workspaces()


def _deny_flashinfer_workspaces() -> None:
    """Models that would call FlashInfer's fused AllReduce then ask the group."""
    if not hasattr(flashinfer_all_reduce, "_create_workspace"):
        raise changed("flashinfer_all_reduce has no _create_workspace")
    flashinfer_all_reduce._create_workspace = lambda *arguments, **options: None
    # Later releases would log an error for the attempt.
    flashinfer_all_reduce._fi_ar_workspace_failed = True
    flashinfer_all_reduce._fi_ar_quant_workspace_failed = True


@overriding
class TcclCudaWorker(Supervising, Worker):
    def determine_available_memory(self, *arguments: Any, **options: Any) -> Any:
        """vLLM sizes the KV cache by what is free after its trial runs."""
        with contextlib.ExitStack() as stack:
            if self._adapter:
                release = self._adapter.return_freed_memory
                for trial in ("profile_run", "profile_cudagraph_memory"):
                    stack.enter_context(followed_by(release, self.model_runner, trial))
            return super().determine_available_memory(*arguments, **options)
