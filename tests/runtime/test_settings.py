"""Each switch of this PyTorch is either read, or known not to decide the bits of a forward."""

import re

import pytest
import torch
from torch.nn.attention import _registry

from ditfuse.runtime import settings


def flag(getter, other=lambda value: not value):
    def flip(setter):
        value = getattr(torch._C, getter)()
        setter(other(value))
        return lambda: setter(*value) if isinstance(value, tuple) else setter(value)

    return flip


def precision(setter):
    value = torch._C._get_fp32_precision_getter("cuda", "matmul")
    setter("cuda", "matmul", "ieee" if value == "tf32" else "tf32")
    return lambda: setter("cuda", "matmul", value)


def reduction(kind):
    return flag(f"_get_cublas_allow_{kind}_reduced_precision_reduction", lambda _: False)


PLAIN = "cublas_allow_fp16_accumulation cublas_allow_tf32 cublaslt_prefer_grouped_gemm"
PLAIN += " cudnn_allow_tf32 cudnn_benchmark cudnn_deterministic cudnn_enabled miopen_immediate"
PLAIN += " deterministic_algorithms math_sdp_allow_fp16_bf16_reduction mkldnn_enabled"
PLAIN += " native_aot_enabled native_aot_unconditional_masked"
ATTENTION = ("cudnn", "fa3", "fa4", "flash", "math", "mem_efficient", "overrideable")
FLIPS = {
    **{f"_set_{name}": flag(f"_get_{name}") for name in PLAIN.split()},
    **{f"_set_sdp_use_{name}": flag(f"_get_{name}_sdp_enabled") for name in ATTENTION},
    "_set_cublas_allow_bf16_reduced_precision_reduction": reduction("bf16"),
    "_set_cublas_allow_fp16_reduced_precision_reduction": reduction("fp16"),
    "_set_cudnn_depthwise_kernel": flag("_get_cudnn_depthwise_kernel", lambda _: "native"),
    "_set_float32_matmul_precision": flag("_get_float32_matmul_precision", lambda _: "high"),
    "_set_fp32_precision_setter": precision,
    "_set_sdp_priority_order": flag("_get_sdp_priority_order", lambda order: order[::-1]),
    "_set_sm_carveout_experimental": flag("_get_sm_carveout_experimental", lambda _: 8),
    "_cuda_set_cudnn_benchmark_limit": flag("_cuda_get_cudnn_benchmark_limit", lambda n: n + 1),
    "_cuda_tunableop_enable": flag("_cuda_tunableop_is_enabled"),
    "_cuda_tunableop_tuning_enable": flag("_cuda_tunableop_tuning_is_enabled"),
    "_cuda_tunableop_wildcard_fallback_enable": flag(
        "_cuda_tunableop_wildcard_fallback_is_enabled"
    ),
    "_cuda_setCublasWorkspaceSize": flag("_cuda_getCublasWorkspaceSize", lambda n: n // 2),
    "_cuda_setCublasLtWorkspaceSize": flag("_cuda_getCublasLtWorkspaceSize", lambda n: n // 2),
}
ON_A_GPU = {
    "_set_blas_preferred_backend": flag("_get_blas_preferred_backend", lambda b: type(b).Cublaslt),
    "_set_linalg_preferred_backend": flag(
        "_get_linalg_preferred_backend", lambda b: type(b).Cusolver
    ),
}
READ_BUT_NOT_FLIPPED = "default_dtype default_tensor_type rocm_fa_preferred_backend"
OF_OTHER_DEVICES = "cpu_allow_fp16_reduced_precision_reduction default_mobile_cpu_allocator"
OF_OTHER_DEVICES += " mkldnn_deterministic nnpack_enabled onednn_allow_tf32 qengine"
OF_NO_KERNEL = """
    autograd_ backcompat_ cached_tensors check_sparse conj deterministic_fill dispatch_mode
    dtensor_ fake_ fwd_grad generator_meta grad_ graph_exec meta_in_tls multithreading neg only_lift
    override_stale print_stack python_dispatcher real_tensor should_use_format skip_next storage_
    symbolize tensor_metadata thread_name throw_on torch_dispatch torch_function tracing_state
    value_trace view_replay warn worker_ Checkpoint Device Memory Stream sync_debug stream_using
"""


def test_no_switch_of_this_release_is_unknown():
    names = dir(torch._C)
    switches = [n for n in names if re.match("_set_|_cuda_set|_cuda_tunableop.*_enable$", n)]
    known = tuple(f"{READ_BUT_NOT_FLIPPED} {OF_OTHER_DEVICES} {OF_NO_KERNEL}".split())
    others = [name for name in switches if name not in FLIPS | ON_A_GPU]
    assert [n for n in others if not re.sub("^(_cuda)?_set_?", "", n).startswith(known)] == []
    assert len(switches) > 50


@pytest.mark.parametrize(
    "switch",
    [name for name in FLIPS if hasattr(torch._C, name) and not name.startswith("_cuda")]
    + [
        pytest.param(name, marks=pytest.mark.gpu)
        for name in FLIPS | ON_A_GPU
        if hasattr(torch._C, name) and (name.startswith("_cuda") or name in ON_A_GPU)
    ],
)
def test_each_switch_is_read(switch):
    before = settings.everything()
    undo = (FLIPS | ON_A_GPU)[switch](getattr(torch._C, switch))
    try:
        assert hash(settings.everything()) != hash(before)
    finally:
        undo()


def test_so_are_those_that_python_keeps(monkeypatch):
    seen = [settings.everything()]
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_ACTIVE", ("FA4", None))
    seen.append(settings.everything())
    monkeypatch.setitem(settings._overrides, ("_fused_rms_norm", "CUDA"), None)
    assert len({*seen, settings.everything()}) == 3
    registry = getattr(getattr(torch, "_native", None), "registry", None)
    assert registry is None or any(own is settings._overrides for own in vars(registry).values())
