"""The one reader of PyTorch's switches that pick a kernel, and so decide bits.

They are grouped by what they can change. A release that lacks a switch has nothing to read there.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable

import torch
from torch.nn.attention import current_flash_attention_impl

from ditfuse.runtime.step import current_step

Reader = Callable[[], Hashable]

_thread = threading.local()


def _exists(name: str) -> bool:
    return hasattr(torch._C, name) and (not name.startswith("_cuda") or torch.cuda.is_available())


def _reader(*getters: str | Reader) -> Reader:
    """A string names a function of `torch._C`."""

    @functools.cache  # Asking for a GPU on import would spoil a later fork.
    def present() -> list[Reader]:
        named = (own for own in getters if callable(own) or _exists(own))
        return [own if callable(own) else getattr(torch._C, own) for own in named]

    return lambda: tuple([get() for get in present()])


def _fp32_precision(backend: str, operation: str) -> Reader:
    return functools.partial(torch._C._get_fp32_precision_getter, backend, operation)


# In later releases, `torch.backends.python_native` can swap any of PyTorch's kernels.
_registry = sys.modules.get("torch._native.registry")
_overrides = getattr(_registry, "_override_libs", getattr(_registry, "_aten_override_libs", {}))
_native_aot = getattr(torch._C, "_get_native_aot_enabled", bool)


def operators() -> Hashable:
    """Those that can change any operator. Each call of an op reads them, so this is quick."""
    return _native_aot(), *_overrides


products = _reader(
    operators,
    "_get_deterministic_algorithms",
    "_get_blas_preferred_backend",
    "_get_cublas_allow_bf16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_accumulation",
    "_get_cublaslt_prefer_grouped_gemm",
    "_get_sm_carveout_experimental",
    "_cuda_getCublasWorkspaceSize",
    "_cuda_getCublasLtWorkspaceSize",
    "_cuda_tunableop_is_enabled",
    "_cuda_tunableop_tuning_is_enabled",
    "_cuda_tunableop_wildcard_fallback_is_enabled",
    _fp32_precision("cuda", "matmul"),
)
convolutions = _reader(
    products,  # Without cuDNN, a convolution is a matrix product.
    "_get_cudnn_enabled",
    "_get_cudnn_benchmark",
    "_get_cudnn_deterministic",
    "_get_cudnn_depthwise_kernel",
    "_cuda_get_cudnn_benchmark_limit",
    "_get_miopen_immediate",
    "_get_mkldnn_enabled",
    _fp32_precision("cuda", "conv"),
    _fp32_precision("mkldnn", "conv"),
)
everything = _reader(
    convolutions,
    "_get_flash_sdp_enabled",
    "_get_fa3_sdp_enabled",
    "_get_fa4_sdp_enabled",
    "_get_mem_efficient_sdp_enabled",
    "_get_cudnn_sdp_enabled",
    "_get_math_sdp_enabled",
    "_get_overrideable_sdp_enabled",
    "_get_math_sdp_allow_fp16_bf16_reduction",
    "_get_rocm_fa_preferred_backend",
    lambda: tuple(torch._C._get_sdp_priority_order()),
    current_flash_attention_impl,
    "_get_linalg_preferred_backend",
    "_get_native_aot_unconditional_masked",
    _fp32_precision("cuda", "rnn"),
    torch.get_default_dtype,
    lambda: (current_step().backend, current_step().exact),
)


def this_thread() -> Hashable:
    """PyTorch keeps cuDNN's choice of kernels for each thread. Python reuses a thread's number."""
    return vars(_thread).setdefault("token", object())
