"""Takes a norm module's work into a kernel, if that does all that its call would do."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from ditfuse.ops import orders
from ditfuse.ops.norm import READERS, Norm, read_written_out
from ditfuse.ops.row.call import MODULATE, row_fields
from ditfuse.patching import autocast
from ditfuse.patching.arguments import Floats
from ditfuse.patching.borrowing import borrowed
from ditfuse.patching.recipe import Declined, note_called
from ditfuse.patching.skipping import Reviewed, constant_to_dynamo, hides_a_parameter, may_skip
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.gradients import needed
from ditfuse.runtime.step import current_step, may_need_gradients

SMALL = 2**21
"""Below so many elements, a pass takes a GPU a few µs, and one of our launches the host 20 more."""


def _layer_norm(module: Any, input: Tensor) -> Tensor:
    own = module._parameters
    if "weight" not in own or "bias" not in own:
        return module.forward(input)
    return torch.layer_norm(input, module.normalized_shape, own["weight"], own["bias"], module.eps)


Reviewed(nn, "LayerNorm", reviewed="9c0098cf", quickly=_layer_norm)
Reviewed(nn, "RMSNorm", reviewed="70bf1466")


def kernel_pays(x: Tensor, dearer: int = 1) -> bool:
    """Whether a kernel that saves only one pass over x is worth what it costs the host.

    With gradients it costs four times as much, since autograd then calls Python in both passes.
    It is `dearer` by a factor if it rules a cheaper way out.
    """
    if is_dynamo_compiling() or x.numel() >= SMALL * dearer * (4 if x.requires_grad else 1):
        return True
    step = current_step()
    return step.replayable or step.backend != "auto"


@constant_to_dynamo
def _mixed_rms_is_by_mean(device: torch.device) -> bool:
    return orders.mixed_rms_is_by_mean(device)


def _as_pytorch_takes_it(norm: Norm, x: Tensor, dtype: torch.dtype) -> Norm | None:
    """For torch's own norm of x as that dtype. Autocast or a weight's dtype may change its way."""
    if _is_any_autocast_enabled() and autocast.widens(f"{norm.kind}_norm", x.device):
        norm.rounding = "fp32"
    elif norm.weight is not None and norm.weight.dtype != dtype:
        if norm.kind == "layer" or not _mixed_rms_is_by_mean(x.device):
            return None
        norm.kind = "rms_by_mean"
    elif norm.bias is not None and norm.bias.dtype != dtype:
        return None
    return norm


def _of_floats(norm: Norm, x: Tensor, rounding: str) -> Norm | None:
    """For `F.rms_norm(x.float(), weight)`, whose result is then rounded in that way."""
    found, weight = _as_pytorch_takes_it(norm, x, torch.float32), norm.weight
    is_widened = norm.rounding == "fp32" != rounding and weight is not None and weight.itemsize < 4
    if is_widened and needed(weight) and may_need_gradients():
        return None  # The reference would sum that gradient with PyTorch's kernel for 16 bits.
    norm.rounding = rounding
    return found


def upcasting(module: nn.Module, x: Tensor, rounding: str) -> Norm | None:
    """The norm that gives `module(x.float())` for torch's RMSNorm, if a kernel may do that."""
    if module.__class__ is nn.RMSNorm:
        return fusable(module, x, of_floats=rounding)
    note_called(module)
    return None


def fusable(
    module: nn.Module, x: Tensor, upcast: bool = False, own: bool = False, of_floats: str = ""
) -> Norm | None:
    """The norm for a kernel to apply to `x`, or to `x.float()` with `upcast`, or else None.

    `own` says that this is the module's own call, so that nothing is skipped. NPUs have their own.
    """
    cls = module.__class__
    reader = READERS.get((cls.__module__, cls.__name__))
    of_floats = "fp32" if upcast and cls is nn.LayerNorm else of_floats
    if reader and not own and "forward" in module.__dict__:
        module = borrowed(module, x.device)
    is_read = reader and (not hides_a_parameter(module) if own else may_skip(module, cls))
    norm = reader(module) if reader and is_read else None
    upcasts = norm is not None and (norm.rounding == "fp32" or (upcast and of_floats == "fp32"))
    if norm is None or not (
        norm.width == x.shape[-1]
        and x.dtype in KERNEL_DTYPES
        and (norm.weight is None or norm.weight.dtype in KERNEL_DTYPES)
        and (norm.bias is None or norm.bias.dtype in KERNEL_DTYPES)
        and (x.is_cuda or x.device.type != "npu")
    ):
        norm = None
    elif of_floats or norm.plus_one is True:  # A module with 1 + weight upcasts its input itself.
        norm = _of_floats(norm, x, of_floats or "output")
    elif norm.rounding == "output" and not norm.plus_one:
        norm = _as_pytorch_takes_it(norm, x, x.dtype)
    elif reader is read_written_out and norm.weight.dtype != x.dtype:  # type: ignore[union-attr]
        # It rounds to x's dtype before the weight, and not to the weight's.
        norm.kind, norm.rounding = "rms_by_mean", "output"
        norm = norm if x.dtype == torch.float32 else None
    if norm is None and not own:
        note_called(module)
    return norm if own or upcasts == upcast else None


def absorb(module: nn.Module | None, x: Tensor) -> tuple[Tensor, Norm | None]:
    """`x` and the norm for a kernel to apply, or else `module(x)` and None."""
    if module is None:
        return x, None
    if norm := fusable(module, x):
        return x, norm
    return module(x), None


def called(module: nn.Module, x: Tensor, head_major: bool) -> Tensor:
    """With `head_major`, stock gives the module `[B, H, S, d]`, which its hooks must then see."""
    return module(x.transpose(1, 2)).transpose(1, 2) if head_major else module(x)


def norm_alone(module: nn.Module, x: Floats, /) -> Tensor | Declined:
    """A norm that is called after all, for its hooks or by stock code, is still one kernel."""
    if norm := fusable(module, x, own=True):
        dtype = x.dtype if norm.rounding == "fp32" else None
        return MODULATE(row_fields(x, norm=norm, dtype=dtype, as_eager=True), (None,))[0]
    return Declined("its weight or its input is not of a dtype and width that the recipe knows")
