"""One autograd node for frozen linears that share an input x and have an adapter each.

Stock makes about fifteen nodes for each. The products here are the very ones that autograd takes,
and x gets its terms in stock's order. A private x is taken over, as by an in-place op: the terms of
its later uses then arrive at the node, where a kernel goes on with their sum. Any other x gets one
node for each layer, and autograd adds its two terms.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.models.parts.projections import once_for_each_input
from ditfuse.ops.low_rank.backward import (
    LOW_RANK_BACKWARD,
    LowRankBackward,
    product,
    scaled_gradient,
)
from ditfuse.ops.low_rank.call import LOW_RANK
from ditfuse.ops.low_rank.products import ALIGNMENT, FEWEST_ROWS
from ditfuse.patching import autocast
from ditfuse.patching.privacy import is_private
from ditfuse.patching.recomputation import saves_through_hooks
from ditfuse.patching.replay.adapters import NUMBERS
from ditfuse.runtime.step import current_step, resumed


class Adapted(NamedTuple):
    """A linear's tensors and its adapter's."""

    weight: Tensor
    bias: Tensor | None
    scaling: float
    down: Tensor
    up: Tensor


def _with_product(y: Tensor, low: Tensor, up: Tensor, scaling: float) -> Tensor:
    if low.numel() < FEWEST_ROWS * (rank := low.shape[-1]):
        term = F.linear(low, up)
        return y + (term if scaling == 1 else term * scaling)
    (y,) = LOW_RANK((y, low, up, (rank,), (scaling,), None, False), (None,))
    return y if y._base is None else y.detach()  # Autograd would forbid writing to a view.


def _summed(
    terms: list[list[Tensor]], earlier: Tensor | None, shape: torch.Size, dtype: torch.dtype
) -> Tensor | None:
    """Adds each layer's two terms to `earlier`. It empties `terms`, which frees them."""
    if not terms:
        return earlier
    dx: Any = None if earlier is None else earlier.flatten(0, -2)
    is_usual = autocast.product_dtype(terms[0][0]) in (None, terms[0][0].dtype)
    while terms:
        call = LowRankBackward._make((*terms.pop(0), dx, dtype))
        (dx,) = LOW_RANK_BACKWARD.in_backward(call, True) if is_usual else call.reference()
    dx = dx.view(shape)
    # A sum keeps the layout of its first term, which decides later bits.
    return dx if earlier is None or earlier.is_contiguous() else (earlier + dx).copy_(dx)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, work: Any, source: Tensor, _: Tensor, x: Tensor, *factors: Tensor
    ) -> tuple[Tensor, ...]:
        """`source` comes twice, to get two terms. Its cast, x, gets only second derivatives."""
        (layers, takes_over, step), dtype = work, x.dtype
        weights, biases, scalings = [*zip(*layers)][:3]
        factors = (*[own if own.dtype is dtype else own.to(dtype) for own in factors],)
        lows = [F.linear(x, down) for down in factors[::2]]
        bases = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases)]
        results = (*map(_with_product, bases, lows, factors[1::2], scalings),)
        ctx.save_for_backward(x, *weights, *lows, *factors)
        ctx.set_materialize_grads(False)
        ctx.rest = scalings, source.dtype if takes_over else None, step
        if takes_over:
            ctx.mark_dirty(source)
        return (*results, source) if takes_over else results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *saved), (scalings, dtype, step) = ctx.saved_tensors, ctx.rest
        rows, count, passes_on = x.flatten(0, -2), len(scalings), ctx.needs_input_grad[1]
        factors, terms = list[Tensor | None](), list[list[Tensor]]()
        layers = saved, saved[count:], saved[2 * count :: 2], saved[2 * count + 1 :: 2]
        for dy, scaling, weight, low, down, up in [*zip(gradients, scalings, *layers)][::-1]:
            if dy is None:
                factors[:0] = None, None
                continue
            low = F.linear(rows, down) if torch.is_grad_enabled() else low.flatten(0, -2)
            scaled, dy_rows = scaled_gradient(dy, scaling), dy.flatten(0, -2)
            scaled = dy_rows if scaled is dy else scaled.flatten(0, -2)
            dlow = product(scaled, up)
            factors[:0] = product(dlow.t(), rows), product(scaled.t(), low)
            if passes_on:
                terms.append([product(dy_rows, weight), dlow, down])
        first = second = None
        if dtype is not None:
            first = resumed(step, _summed, terms, gradients[-1], x.shape, dtype)
        elif terms:
            ((second, dlow, down),) = terms
            first, second = product(dlow, down).view_as(x), second.view_as(x)
        return None, first, second, None, *factors


_apply = super(torch.autograd.Function, _Node).apply


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def _fits(layer: Adapted, x: Tensor, autocasts: torch.dtype | None) -> bool:
    """Whether x, the weights and all that is made of them are of one 16-bit dtype once cast."""
    weight, bias, scaling, down, up = layer
    if not (type(weight) is type(down) is type(up) is nn.Parameter and type(scaling) in NUMBERS):
        return False
    dtype, own = weight.dtype, down.dtype
    if autocasts is None:
        is_cast = x.dtype is dtype is own
    else:
        is_cast = autocasts is dtype and own in (dtype, torch.float32) and x.dtype in (dtype, own)
    return (
        is_cast
        and up.dtype is own
        and dtype.itemsize == 2
        and (down.requires_grad and up.requires_grad and not weight.requires_grad)
        and (bias is None or (bias.dtype is dtype and not bias.requires_grad))
        and weight.is_contiguous() & down.is_contiguous() & up.is_contiguous()
        and (down.shape[0] > 1 or x.numel() > x.shape[-1])  # Else `low` is a row and a column.
    )


def _is_usual(x: Tensor) -> bool:
    if not (type(x) is Tensor and x.ndim > 1 and x.is_contiguous() and x.numel()):
        return False
    is_kept = x.is_leaf and x.requires_grad and x.dtype is torch.float32  # By autocast, once cast.
    # Autograd takes other products for a row that also looks like a column.
    return not (is_kept or x.stride(-2) == 1 or (x.is_cuda and x.data_ptr() % ALIGNMENT))


def in_one_node(layers: Sequence[Adapted], x: Tensor) -> Sequence[Tensor] | None:
    """The direct layers' results, or None if this is not the usual case."""
    autocasts, first = autocast.product_dtype(x), layers[0]
    takes_over = is_private(x) and x._base is None
    if not (_is_usual(x) and (takes_over or len(layers) == 1)):
        return None
    if not all(map(_fits, layers, repeat(x), repeat(autocasts))):
        return None
    # A leaf may be the caller's, to overwrite or made in inference mode. Stock saves a copy of it.
    dtype = first.weight.dtype
    is_copied = x.dtype is not dtype or (x.is_leaf and first.down.dtype is not dtype)
    cast = once_for_each_input(_copy, x, dtype) if is_copied else x
    step, factors = current_step(), [own for layer in layers for own in layer[3:]]
    if not (step.has_ended and saves_through_hooks()):  # Else its graph is thrown away.
        factors = [own if own.dtype is dtype else autocast.kept_cast(own) for own in factors]
    version = x._version if takes_over else 0
    results = _apply((layers, takes_over, step.later or step), x, x, cast, *factors)
    if takes_over:  # Its values are as they were.
        torch._C._autograd._unsafe_set_version_counter((x,), (version,))
    return results[: len(layers)]
