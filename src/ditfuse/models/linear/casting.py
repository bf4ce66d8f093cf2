"""diffusers' layerwise casting. The stored weight is put aside for the call, and then put back."""

from typing import Any

import torch
from diffusers.hooks import layerwise_casting as stock
from torch import Tensor, nn

from ditfuse.ops.dequantise import DEQUANTISE
from ditfuse.patching.family import Family
from ditfuse.patching.forwards import is_class_forward
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.call import KERNEL_DTYPES

_FORMATS = {torch.float8_e4m3fn: "e4m3fn", torch.float8_e5m2: "e5m2"}
_ASIDE = "_ditfuse_aside"
_AS_STOCK = Declined("")


def _upcast(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if stored.dim() < 2 or stored.shape[-1] % 8 or not stored.is_contiguous():
        return stored.to(dtype)
    return DEQUANTISE((stored.view(torch.uint8), _FORMATS[stored.dtype], dtype), (None,))[0]


@Recipe(
    stock,
    "LayerwiseCastingHook",
    layer="Layerwise casting",
    method="pre_forward",
    reviewed="8f5e5c69",
)
def before(hook: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    vars(hook).pop(_ASIDE, None)
    weights = [weight for weight in module._parameters.values() if weight is not None]
    # Only then is it known that nothing writes to the weights or moves them during the call.
    alone = type(module).__module__.startswith("torch.nn.") and not (
        module._modules or module._buffers
    )
    if not (alone and is_class_forward(hook.fn_ref.forward, module)) or torch.is_grad_enabled():
        return _AS_STOCK
    if hook.storage_dtype not in _FORMATS or hook.compute_dtype not in KERNEL_DTYPES:
        return _AS_STOCK
    if getattr(module, "max_norm", None) is not None or not all(
        type(w) is nn.Parameter and w.dtype == hook.storage_dtype and w.grad is None
        for w in weights
    ):
        return _AS_STOCK
    aside = [(weight, weight.data, _upcast(weight.data, hook.compute_dtype)) for weight in weights]
    for weight, _, upcast in aside:
        weight.data = upcast
    vars(hook)[_ASIDE] = aside
    return args, kwargs


@Recipe(
    stock,
    "LayerwiseCastingHook",
    layer="Layerwise casting",
    method="post_forward",
    reviewed="ea0338c1",
)
def after(hook: Any, module: Any, output: Any) -> Any:
    aside = vars(hook).pop(_ASIDE, None)
    # A call that raised has left its list behind, and the weights may have changed since.
    if aside is None or any(w.data_ptr() != upcast.data_ptr() for w, _, upcast in aside):
        return _AS_STOCK
    for weight, stored, _ in aside:
        weight.data = stored
    return output


FAMILY = Family(parts=[before, after])
