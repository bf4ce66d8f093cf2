"""A frozen linear and its one adapter as a single autograd node, in place of about fifteen.

Its products are the very ones that autograd takes, and x gets its two terms in stock's order.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.models.parts.projections import once_for_each_input
from ditfuse.ops.low_rank import (
    ALIGNMENT,
    FEWEST_ROWS,
    LOW_RANK,
    linear_gradients,
    low_rank_gradients,
)
from ditfuse.patching import autocast
from ditfuse.patching.recomputation import saves_through_hooks
from ditfuse.patching.replay.adapters import NUMBERS
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.step import current_step


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, _: Tensor, __: Tensor, x: Tensor, *factors: Tensor) -> Tensor:
        """The unnamed inputs take the terms. x is their cast, and gets only later orders'."""
        (weight, bias, ctx.scaling), (down, up) = rest, factors
        if down.dtype is not x.dtype:
            down, up = down.to(x.dtype), up.to(x.dtype)
        low = F.linear(x, down)
        call = F.linear(x, weight, bias), low, up, (low.shape[-1],), (ctx.scaling,), None, False
        (y,) = LOW_RANK(call, (None,))
        ctx.save_for_backward(x, weight, down, up, low)
        return y if y._base is None else y.detach()  # Autograd would forbid writing to a view.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        if torch.is_grad_enabled():
            low = F.linear(x, down)
        passes_on = ctx.needs_input_grad[1]
        dlow, dup = low_rank_gradients(dy, low, up, ctx.scaling)
        first, ddown = linear_gradients(dlow, x, down if passes_on else None)  # type: ignore[arg-type]
        second = linear_gradients(dy, None, weight)[0] if passes_on else None
        return None, first, second, None, ddown, dup


_apply = super(torch.autograd.Function, _Adapted).apply


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def adapted(layer: Any, name: str, x: Tensor) -> Tensor | None:
    """A direct layer's result with that adapter, or None if this is not the usual case."""
    base, scaling = layer.base_layer, layer.scaling[name]
    down, up = layer.lora_A._modules[name], layer.lora_B._modules[name]
    is_usual = type(base) is type(down) is type(up) and may_skip(base, nn.Linear)
    if not (is_usual and may_skip(layer.lora_dropout._modules[name], nn.Identity)):
        return None
    weight, bias = base.weight, base.bias
    a, b, dtype = down.weight, up.weight, autocast.product_dtype(x)
    if dtype is None:
        fits = x.dtype is (dtype := weight.dtype) is a.dtype is b.dtype
    else:  # Autocast keeps a leaf's cast, in which its terms would add up.
        is_kept = x.is_leaf and x.requires_grad
        fits = x.dtype is dtype or (x.dtype is a.dtype is torch.float32 and not is_kept)
        fits = fits and a.dtype is b.dtype in (dtype, torch.float32)
    if not (
        fits
        and type(x) is Tensor
        and type(weight) is type(a) is type(b) is nn.Parameter
        and weight.dtype is dtype
        and dtype.itemsize == 2
        and type(scaling) in NUMBERS
        and down.bias is up.bias is None
        and (a.requires_grad and b.requires_grad and not weight.requires_grad)
        and (bias is None or (bias.dtype is dtype and not bias.requires_grad))
        and x.ndim > 1
        and x.numel() >= FEWEST_ROWS * x.shape[-1] > 0
        and x.is_contiguous() & weight.is_contiguous() & a.is_contiguous() & b.is_contiguous()
        and not (x.is_cuda and x.data_ptr() % ALIGNMENT)
    ):
        return None
    # A leaf may be the caller's, to overwrite or made in inference mode. Stock saves a copy of it.
    is_copied = x.dtype is not dtype or (x.is_leaf and a.dtype is not dtype)
    cast = once_for_each_input(_copy, x, dtype) if is_copied else x
    if not (current_step().has_ended and saves_through_hooks()):  # Else its graph is thrown away.
        a, b = autocast.cast_weight(a), autocast.cast_weight(b)
    return _apply((weight, bias, scaling), x, x, cast, a, b)
