"""The vLLM plugin's entry points. Every vLLM process runs them, so they import nothing unasked."""

import os

VARIABLE = "TCCL_VLLM"
_PLATFORMS = {
    "vllm.platforms.cuda.CudaPlatform": "tccl.vllm.cuda_platform.TcclCudaPlatform",
    "vllm.platforms.cpu.CpuPlatform": "tccl.vllm.cpu_platform.TcclCpuPlatform",
}


def select_platform() -> str | None:
    """Name tccl's subclass of the platform that vLLM would have chosen, if the user asks for it."""
    value = os.environ.get(VARIABLE, "")
    if value in ("", "0"):
        return None
    if value != "1":
        raise ValueError(f"tccl: {VARIABLE} is {value!r}, expected 0 or 1")
    from tccl.vllm.hooks import relying_on_vllm

    with relying_on_vllm():
        from vllm.platforms import cpu_platform_plugin, cuda_platform_plugin

    found = cuda_platform_plugin() or cpu_platform_plugin()
    if found not in _PLATFORMS:
        raise RuntimeError(
            f"tccl: {VARIABLE}=1 needs vLLM's CUDA platform or its plain CPU platform, "
            f"and vLLM found {found or 'neither'}"
        )
    return _PLATFORMS[found]


def require_platform() -> None:
    """Stop a vLLM that would run without tccl: it only logs what `select_platform` raises."""
    if not (wanted := select_platform()):
        return
    from vllm.platforms import current_platform

    chosen = f"{type(current_platform).__module__}.{type(current_platform).__qualname__}"
    if chosen != wanted:
        raise RuntimeError(
            f"tccl: {VARIABLE}=1, but vLLM chose {chosen} without asking its platform plugins. "
            f"Unset VLLM_TARGET_DEVICE=cpu, and set {VARIABLE} before the process imports vLLM."
        )
