"""What autocast does to stock's code. It only moves the points at which values are rounded.

The ops ignore it, so recipes put those roundings into their calls.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from ditfuse.patching.skipping import constant_to_dynamo
from ditfuse.runtime.experiment import apart

_einsum = torch._VF.einsum  # type: ignore[attr-defined]
_DEVICES = ("cuda", "cpu")
_RESTATED = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "group_norm": lambda x: F.group_norm(x, 1),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2.0),
    "pow": lambda x: x**2,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "mean": lambda x: x.mean(-1),
    "replicate": lambda x: F.pad(x[:, None], (1,) * 6, "replicate"),
    "reflect": lambda x: F.pad(x[:, None], (1,) * 6, "reflect"),
}
_WIDENED = {"layer_norm", "group_norm", "interpolate", "pow"}
"""What the recipes expect in fp32. `rms_norm` joins them from PyTorch 2.12."""


@functools.cache
def widened(device: str) -> frozenset[str]:
    """Which of the functions that recipes restate this build's autocast runs in fp32."""
    with apart(torch.device(device)), torch.autocast(device, torch.float16):
        x = torch.empty(0, 2, 2, 2, dtype=torch.float16, device=device)
        return frozenset(name for name, run in _RESTATED.items() if run(x).dtype != x.dtype)


@constant_to_dynamo
def obstacle() -> str | None:
    """Why recipes cannot follow the autocast that is on, if they cannot."""
    devices = [*filter(torch.is_autocast_enabled, _DEVICES)]
    if devices and all(widened(device) - {"rms_norm"} == _WIDENED for device in devices):
        return None
    return "an autocast is on that rounds in other places than CUDA's"


@constant_to_dynamo
def _dtype_on(device: str) -> torch.dtype | None:
    is_on = device in _DEVICES and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def product_dtype(x: Tensor) -> torch.dtype | None:
    """What a linear or a convolution would cast x and its weights to, if autocast is on."""
    return _dtype_on("cuda" if x.is_cuda else x.device.type) if _is_any_autocast_enabled() else None


@constant_to_dynamo
def _widens_on(device: str, function: str) -> bool:
    return _dtype_on(device) is not None and function in widened(device)


def widens(function: str, device: torch.device) -> bool:
    """Whether autocast now runs that function in fp32."""
    return _is_any_autocast_enabled() and _widens_on(device.type, function)


def cast_weight(weight: Tensor) -> Tensor:
    """The weight as a linear or a convolution would get it.

    Autocast keeps that copy for later uses, whose gradients add up in it. `einsum` hands it out.
    """
    dtype = product_dtype(weight)
    return weight if dtype in (None, weight.dtype) else _einsum("...", (weight,))


def kept_cast(weight: Tensor) -> Tensor:
    """For a weight that autocast does cast, and that needs a gradient: that copy, and no view."""
    view = _einsum("...", (weight,))
    return view if view._base is None else view._base
