"""How a call takes part in autograd: as one node, whose backward pass is made of calls too.

What a node saves depends on the call's shapes and options alone, and never on its route. So a
checkpoint's recomputation saves what its forward pass did.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ditfuse.runtime.call import Outs
from ditfuse.runtime.step import current_step, resumed

NEEDED = "gradients are needed"

Saved = Mapping[str | int | None, Tensor]


class Derivative(NamedTuple):
    """It holds no tensor, since it serves all calls of one signature."""

    terms: Sequence[str]
    """The fields that can get a gradient. "x again" is a second term, which x gets after the first.

    Autograd sums a term over the axes along which its field is broadcast, and then casts it.
    """
    saved: Sequence[str | int | None]
    """The fields that the backward pass reads, and by their places the results."""
    backward: Callable[..., Mapping[str, Tensor | None]]
    """Takes what was saved and each result's gradient or None, and gives the terms by name."""
    constants: Sequence[int] = ()
    """The results that depend on nothing which needs a gradient."""


class InParts(NamedTuple):
    """A call that PyTorch and smaller calls compute, each with its own derivative."""

    run: Callable[[Any, Outs], list[Tensor]]
    reason: str = ""
    """Why PyTorch does a part that a kernel would do without gradients."""


def needed(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Node:
    """A derivative, reduced to the places of the fields that one signature has."""

    def __init__(self, call: Any, derivative: Derivative) -> None:
        places = {name: place for place, name in enumerate(call._fields)}
        terms = {name: places[name.removesuffix(" again")] for name in derivative.terms}
        self.terms = {name: place for name, place in terms.items() if needed(call[place])}
        self.saved = {
            key: len(call) + key if isinstance(key, int) else places[key]
            for key in derivative.saved
            if key is not None and (isinstance(key, int) or call[places[key]] is not None)
        }
        saved = (call[place] for place in self.saved.values() if place < len(call))
        self.copies = any(own is not None and own.is_inference() for own in saved)
        self.backward, self.constants = derivative.backward, derivative.constants

    def apply(self, run: Callable[[], list[Tensor]], fields: Sequence[Any]) -> list[Tensor]:
        return [*_apply((self, run, fields), *map(fields.__getitem__, self.terms.values()))]


def _usable(x: Any) -> Any:
    """Autograd refuses a tensor that was made in inference mode."""
    return x.clone() if x is not None and x.is_inference() else x


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Any, *terms: Tensor) -> tuple[Tensor, ...]:
        node, run, fields = work
        # Autograd would forbid writing to a view that a reference has returned.
        results = [y if y._base is None else y.detach() for y in run()]
        saved = map((*fields, *results).__getitem__, node.saved.values())
        ctx.save_for_backward(*map(_usable, saved) if node.copies else saved)
        ctx.set_materialize_grads(False)
        if node.constants:
            ctx.mark_non_differentiable(*map(results.__getitem__, node.constants))
        ctx.node, ctx.step = node, (step := current_step()).later or step
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        node = ctx.node
        saved = dict(zip(node.saved, ctx.saved_tensors))
        return None, *map(resumed(ctx.step, node.backward, saved, *gradients).get, node.terms)


# `Function.apply` would first look for transforms, which the operator has just done.
_apply = super(torch.autograd.Function, _Fused).apply


def pulled_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> list[Tensor]:
    """Autograd's gradients for `function(*inputs)`, which is the reference of a backward call."""
    twice = torch.is_grad_enabled()
    with torch.inference_mode(False):  # That enables autograd even inside a registered op.
        inputs = [*map(_usable, inputs)]
        own = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        return [*torch.autograd.grad(function(*own), own, gradients, create_graph=twice)]
