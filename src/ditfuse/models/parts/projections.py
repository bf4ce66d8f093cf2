"""Linear layers, and what several of them share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ditfuse.patching.privacy import is_private
from ditfuse.patching.record import is_direct
from ditfuse.patching.skipping import Reviewed, may_skip
from ditfuse.runtime.memo import noted, noting
from ditfuse.runtime.operator import Fields

Work = TypeVar("Work")

TOGETHER: dict[type, Callable[[Sequence[Any], Tensor], Sequence[Tensor] | None]] = {}
"""By the first one's class, how several layers that are trained can share a private input."""

AFTER_NORM: dict[type, Callable[[Tensor, Fields], list[Tensor] | None]] = {}
"""By the type of its weight, a row call that also prepares a linear's input. It may give None."""


def _linear(module: Any, input: Tensor) -> Tensor:
    own = module._parameters
    if "weight" in own and "bias" in own:
        return F.linear(input, own["weight"], own["bias"])
    return module.forward(input)


Reviewed(nn, "Linear", reviewed="7d05312b", quickly=_linear)


def linears(x: Tensor, first: Any, *others: Any, context: Tensor | None = None) -> list[Tensor]:
    """Each one's result for x. The `others` may take a `context`.

    FP8 quantises each input once, and LoRAs that are trained under autocast cast it once.
    """
    if x.requires_grad and context is None and not is_compiling() and is_private(x):
        together = TOGETHER.get(first.__class__)
        if together and (found := together((first, *others), x)):
            return [*found]
    y, own = x if context is None else context, getattr(first, "_parameters", {})
    if (x.requires_grad and x.dtype is torch.float32 and is_direct(first)) or (
        type(own.get("weight")).__name__ == "Float8Tensor" and _are_plain(first, *others)
    ):
        with noting(linears, {}):
            return [first(x), *[other(y) for other in others]]
    results = [first(x)]
    for other in others:
        results.append(other(y))
    return results


def prepared_for(layer: Any, call: Fields) -> list[Tensor] | None:
    """The row call's results, if the layer's first linear has a use for more work in that kernel.

    A layer that is not direct could change its input unnoticed.
    """
    if not (hasattr(type(layer), "_first_linear") and (linear := layer._first_linear)):
        return None
    prepare = AFTER_NORM.get(type(weight := linear["_parameters"].get("weight")))
    return prepare(weight, call) if prepare else None


def _are_plain(*modules: nn.Module) -> bool:
    """A hook could change an input between two layers."""
    return not is_compiling() and all(may_skip(own, nn.Linear) for own in modules)


def once_for_each_input(work: Callable[..., Work], x: Tensor, *options: object) -> Work:
    """`work(x, *options)`, which is not repeated within one call of `linears`."""
    done = noted(linears)
    if done is None:
        return work(x, *options)
    key = work, id(x), options
    if key not in done:
        done[key] = x, work(x, *options)  # x stays alive, so that no other tensor gets its id.
    return done[key][1]
