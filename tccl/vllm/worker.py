"""What the CUDA and CPU workers share: the health check, sleep, and the line in the log."""

from typing import Any

import tccl
from tccl.vllm import optional
from tccl.vllm.adapter import Adapter
from tccl.vllm.by_hand import serve_fused_calls
from tccl.vllm.hooks import changed, in_later_releases, overriding, relying_on_vllm

with relying_on_vllm():
    from vllm.distributed import get_tp_group
    from vllm.logger import init_logger
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.worker_base import WorkerBase

_log = init_logger("vllm.tccl")  # vLLM shows only the loggers under its own.


@overriding
class _CheckedOutput(AsyncModelRunnerOutput):
    """A step that is still running, and can be judged only once it has been waited for."""

    def __init__(self, pending: Any) -> None:
        self._pending = pending

    def get_output(self) -> Any:
        return _checked(self._pending.get_output())

    @in_later_releases
    def get_kv_connector_output(self) -> Any:
        return self._pending.get_kv_connector_output()


def _checked(output: Any) -> Any:
    """A failed call in a CUDA graph raises nothing, and its step's tokens would be wrong."""
    tccl.check()
    return _CheckedOutput(output) if isinstance(output, AsyncModelRunnerOutput) else output


class Supervising(WorkerBase):
    """Goes before a platform's worker."""

    _adapter: Adapter | None = None
    _serves_experts = False

    def init_device(self) -> None:
        optional.set_serving(True)
        super().init_device()
        if not optional.is_serving():  # The communicator has found that tccl cannot.
            optional.restore(self.vllm_config)
            return
        group = get_tp_group()
        if group.world_size == 1:
            if not self._serves_experts:
                _log.warning("tccl has nothing to do: the tensor-parallel size is 1")
            return
        self._adapter = getattr(group.device_communicator, "adapter", None)
        if not self._adapter:
            raise changed("its tensor-parallel group did not take tccl's communicator")
        if self.model_config.enforce_eager:
            # The operator that vLLM wraps around it is for the compiler, and costs the host more.
            group.all_reduce = group.device_communicator.all_reduce
        if group.rank_in_group == 0:
            _log.info("tccl is active: it serves the tensor-parallel ranks %s", group.ranks)

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        if self._adapter:
            serve_fused_calls(self._adapter)

    def execute_model(self, *arguments: Any, **options: Any) -> Any:
        return _checked(super().execute_model(*arguments, **options))

    def sample_tokens(self, *arguments: Any, **options: Any) -> Any:
        return _checked(super().sample_tokens(*arguments, **options))

    def check_health(self) -> None:
        super().check_health()
        tccl.check()

    def sleep(self, *arguments: Any, **options: Any) -> None:
        super().sleep(*arguments, **options)
        if self._adapter:
            self._adapter.set_asleep(True)

    def wake_up(self, *arguments: Any, **options: Any) -> None:
        if self._adapter:  # Whatever the tags: an update of the weights may use collectives.
            self._adapter.set_asleep(False)
        super().wake_up(*arguments, **options)

    def tccl_stats(self) -> dict[str, Any] | None:
        """For `collective_rpc`."""
        return self._adapter.stats() if self._adapter else None
