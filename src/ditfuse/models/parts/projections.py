"""Linear layers, without the cost of a module's call wherever nothing can tell."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.patching.skipping import Reviewed, may_skip
from ditfuse.runtime.memo import noted, noting

Work = TypeVar("Work")

Reviewed(nn, "Linear", reviewed="7d05312b")


def linear(module: Any, x: Tensor) -> Tensor:
    """`module(x)`, for what is usually a linear layer."""
    if may_skip(module, nn.Linear) and "weight" in (own := module._parameters) and "bias" in own:
        return F.linear(x, own["weight"], own["bias"])
    return module(x)


def linears(parent: Any, **inputs: Tensor) -> list[Tensor]:
    """Each named child's result, in turn. FP8 layers quantise an input that they share once."""
    results = []
    for name, x in inputs.items():
        is_child = name in parent._modules and name not in parent.__dict__
        module = parent._modules[name] if is_child else getattr(parent, name)
        own = module._parameters if may_skip(module, nn.Linear) else {}
        if "weight" not in own or "bias" not in own:
            results.append(module(x))
        elif not results and type(own["weight"]).__name__ == "Float8Tensor":
            return _sharing_work([getattr(parent, name) for name in inputs], [*inputs.values()])
        else:
            results.append(F.linear(x, own["weight"], own["bias"]))
    return results


def _sharing_work(modules: list[nn.Module], inputs: list[Tensor]) -> list[Tensor]:
    """A hook could change an input between two layers."""
    plain = not torch.compiler.is_compiling() and all(may_skip(own, nn.Linear) for own in modules)
    with noting(linears, {}) if plain else contextlib.nullcontext():
        return [*map(linear, modules, inputs)]


def once_for_each_input(work: Callable[..., Work], x: Tensor, *options: object) -> Work:
    """`work(x, *options)`, which is not repeated within one call of `linears`."""
    done = noted(linears)
    if done is None:
        return work(x, *options)
    key = work, id(x), options
    if key not in done:
        done[key] = x, work(x, *options)  # x stays alive, so that no other tensor gets its id.
    return done[key][1]
