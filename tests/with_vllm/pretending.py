"""Lets vLLM's real CUDA classes load where there is neither a GPU nor a CUDA build."""

import sys
import types
from unittest import mock

import torch

NAMED_ON_IMPORT = """
    cutlass_scaled_mm_supports_block_fp8 cutlass_scaled_mm_supports_fp8
    dynamic_per_token_scaled_fp8_quant dynamic_scaled_fp8_quant fused_add_rms_norm_static_fp8_quant
    fused_qk_norm_rope rms_norm_dynamic_per_token_quant rms_norm_per_block_quant
    rms_norm_static_fp8_quant rotary_embedding silu_and_mul silu_and_mul_per_block_quant
    silu_and_mul_quant static_scaled_fp8_quant fused_add_rms_norm rms_norm
"""


def name_missing_kernels():
    """vLLM's compiler passes look them up, although these tests run none."""
    for name in NAMED_ON_IMPORT.split():
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, mock.Mock(return_value=False))


def pretend_hopper():
    """Call this before anything asks vLLM for its platform."""
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    for extension in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{extension}"] = types.ModuleType("kernels")
    from vllm.platforms.cuda import CudaPlatform

    for name in NAMED_ON_IMPORT.split():
        setattr(torch.ops._C, name, mock.Mock(return_value=False))
    CudaPlatform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    vllm.platforms._current_platform = None  # Some releases choose one as they are imported.
    vllm.platforms.cuda_platform_plugin = lambda: "vllm.platforms.cuda.CudaPlatform"
