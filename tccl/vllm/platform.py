"""What the CUDA and CPU platforms share. They load too early to import the classes they name."""

import hashlib
import os
import pkgutil
from pathlib import Path
from typing import Any

from tccl.vllm import optional
from tccl.vllm.hooks import relying_on_vllm

with relying_on_vllm():
    from vllm.platforms.interface import Platform

_RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


class Substituting(Platform):
    """Goes before a platform of vLLM's."""

    _communicator: str
    _stock_worker: str
    _worker: str

    @classmethod
    def get_device_communicator_cls(cls) -> Any:
        return cls._communicator if optional.is_serving() else super().get_device_communicator_cls()

    @classmethod
    def get_pass_manager_cls(cls) -> Any:
        ours = "tccl.vllm.fusion.PassManager"
        return ours if optional.is_serving() else super().get_pass_manager_cls()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """It may run more than once."""
        super().check_and_update_config(vllm_config)
        with relying_on_vllm():
            if not optional.is_required() and (reason := _obstacle(vllm_config, cls)):
                optional.say(reason)
                optional.restore(vllm_config)
                return
            if conflict := _conflict(vllm_config):
                raise ValueError(f"tccl: TCCL_VLLM=1 does not go with {conflict}")
            _choose_worker(vllm_config.parallel_config, cls._stock_worker, cls._worker)
            _separate_compile_cache(vllm_config)
            _forward_variables(vllm_config.parallel_config)


def _obstacle(config: Any, platform: type[Substituting]) -> str | None:
    """Whatever would stop vLLM under TCCL_VLLM=1, at its start or when it compiles."""
    parallel = config.parallel_config
    if parallel.tensor_parallel_size == 1:
        return "the tensor-parallel size is 1"
    if conflict := _conflict(config):
        return f"the plugin does not go with {conflict}"
    if parallel.worker_cls not in (platform._stock_worker, platform._worker):
        return f"--worker-cls is {parallel.worker_cls}"
    # Only the oldest vLLM has this option.
    if getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False):
        return "fuse_gemm_comms takes the collectives"
    return None if isinstance(config.additional_config, dict) else "additional_config is no dict"


def _conflict(config: Any) -> str | None:
    parallel = config.parallel_config
    # The oldest vLLM has neither option.
    monokernel = getattr(config.kernel_config, "monokernel", False)
    schedule = getattr(parallel, "dbo_schedule", None)
    conflicts = {
        "--monokernel, whose kernels do their own collectives": monokernel,
        "--enable-elastic-ep, which accepts only vLLM's communicator": parallel.enable_elastic_ep,
        "--enable-dbo's all-reduce-overlap, which calls one group from two streams": (
            parallel.enable_dbo and schedule == "all-reduce-overlap"
        ),
    }
    return next((conflict for conflict, present in conflicts.items() if present), None)


def _choose_worker(parallel: Any, stock: str, ours: str) -> None:
    chosen = parallel.worker_cls
    if chosen in (stock, ours):
        parallel.worker_cls = ours
    elif not issubclass(pkgutil.resolve_name(chosen), pkgutil.resolve_name(ours)):
        raise ValueError(f"tccl: --worker-cls is {chosen}, expected a subclass of {ours}")


def _forward_variables(parallel: Any) -> None:
    """Ray's workers choose their platform before vLLM sends them the driver's environment."""
    if "ray" not in (parallel.distributed_executor_backend, parallel.data_parallel_backend):
        return
    ours = {name: value for name, value in os.environ.items() if name.startswith("TCCL_")}
    runtime = dict(parallel.ray_runtime_env or {})
    parallel.ray_runtime_env = runtime | {"env_vars": ours | runtime.get("env_vars", {})}
    # Data-parallel engines, and the older of Ray's executors, go by this list instead.
    listed = filter(None, os.environ.get(_RAY_COPIES, "").split(","))
    os.environ[_RAY_COPIES] = ",".join(sorted({*listed, *ours}))


def _separate_compile_cache(config: Any) -> None:
    """vLLM's key leaves out platform and passes, so it would load graphs that go around tccl."""
    if not isinstance(extra := config.additional_config, dict):
        raise ValueError(f"tccl: additional_config is a {type(extra).__name__}, expected a dict")
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    config.additional_config = extra | {"tccl": hashlib.sha256(sources).hexdigest()[:16]}
