"""A LoRA keeps its input for the backward pass, which is a fourth of a block's activations.

Where glue has made that input from tensors that are kept anyway, it is made again instead. Under
a checkpoint nothing is kept, so there it is saved as usual, and noted as private.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ditfuse.models.parts.norms import kernel_pays
from ditfuse.ops.low_rank.backward import linear_gradients
from ditfuse.patching.privacy import note_private
from ditfuse.patching.recomputation import saves_through_hooks
from ditfuse.runtime.step import current_step, may_need_gradients, resumed


class Making(NamedTuple):
    make: Callable[..., Tensor]
    arguments: Sequence[Any]
    versions: list[int]


_makings = WeakIdKeyDictionary()


def _versions(*values: object) -> list[int]:
    return [value._version for value in values if isinstance(value, Tensor)]


def remakable(y: Tensor, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Notes that y is `make(*arguments)`, if that is worth the host's time. y needs a gradient."""
    if not may_need_gradients():
        return y
    if saves_through_hooks():
        note_private(y)
    elif kernel_pays(y) and not any(
        isinstance(own, Tensor) and own.is_inference() for own in arguments
    ):
        _makings[y] = Making(make, arguments, _versions(y, *arguments))
    return y


def made(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`make(*arguments)`, which must not depend on autocast."""
    y = make(*arguments)
    return remakable(y, make, *arguments) if y.requires_grad else y


def making_of(x: Tensor) -> Making | None:
    """How x can be made again, unless it or what it was made from has been written to since."""
    making = None if saves_through_hooks() else _makings.get(x)
    return making if making and making.versions == _versions(x, *making.arguments) else None


def projected(x: Tensor, weight: Tensor, making: Making) -> Tensor:
    """`F.linear` of a contiguous x, which is the making's result or a cast of that."""
    return _Projection.apply(x.to(weight.dtype), weight, making, x.dtype)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, making: Making, dtype: torch.dtype) -> Tensor:
        tensors = {i: own for i, own in enumerate(making.arguments) if isinstance(own, Tensor)}
        ctx.save_for_backward(weight, *tensors.values())
        ctx.others = [None if i in tensors else own for i, own in enumerate(making.arguments)]
        ctx.make, ctx.places, ctx.dtype = making.make, [*tensors], dtype
        ctx.step = (step := current_step()).later or step
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, *tensors = ctx.saved_tensors
        saved = dict(zip(ctx.places, tensors))
        arguments = [saved.get(place, own) for place, own in enumerate(ctx.others)]
        x = resumed(ctx.step, ctx.make, *arguments)
        return *linear_gradients(dy, x.to(ctx.dtype).to(weight.dtype), weight), None, None
