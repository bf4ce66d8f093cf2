"""What a graph is captured for: a call's shapes and Python arguments, and PyTorch's settings."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, backends

from ditfuse.runtime import choice
from ditfuse.runtime.launch import VECTOR_BYTES
from ditfuse.runtime.operator import is_plain

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)


class Unreplayable(Exception):
    """Says why a call cannot be replayed."""


def describe(item: Any, tensors: list[Tensor]) -> Hashable:
    """All of `item` but its tensors' values. It appends each of those to `tensors`, once."""
    if isinstance(item, Tensor):
        if type(item) not in (Tensor, torch.nn.Parameter) or not is_plain(item):
            raise Unreplayable("it takes or returns a tensor that is not plain")
        place = next((i for i, known in enumerate(tensors) if known is item), len(tensors))
        tensors[place : place + 1] = [item]
        return place, item.dtype, item.shape, item.stride(), item.data_ptr() % VECTOR_BYTES
    if type(item) in _CONSTANTS:
        return repr(item)  # To Python, 1, 1.0 and True are equal.
    if isinstance(item, dict):
        return type(item), *((key, describe(own, tensors)) for key, own in item.items())
    if type(item) in (list, tuple):
        return type(item), *(describe(own, tensors) for own in item)
    raise Unreplayable(f"it takes or returns a {type(item).__name__}, which may change unseen")


def settings() -> Hashable:
    """Everything outside the model by which PyTorch or ditfuse picks a kernel."""
    matmul, cudnn, cuda = backends.cuda.matmul, backends.cudnn, backends.cuda
    return (
        *(choice.current_backend.get(), choice.must_be_exact.get()),
        *(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.get_default_dtype()),
        *(torch.are_deterministic_algorithms_enabled(), cuda.preferred_blas_library()),
        *(matmul.fp32_precision, matmul.allow_fp16_accumulation),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        *torch._C._get_sdp_priority_order(),
    )
