"""Swaps a module's innermost forward, under whatever hooks it has.

Only this file knows where accelerate and diffusers keep the forward that their hooks wrap. Writing
over `module.forward` instead would lose those hooks, and a closure would survive neither `deepcopy`
nor pickle: so the replacement is a `functools.partial` of a module-level function.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ditfuse.patching.views import one_step
from ditfuse.runtime.tally import Tally, counting


@dataclass(eq=False)
class PatchState(Tally):
    """Shared by the patched modules of one model."""

    active: bool = True


def counted(state: PatchState, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A model's own forward. It keeps the count going while blocks run compiled."""
    if torch.compiler.is_compiling():
        return type(model).forward(model, *args, **kwargs)
    with counting(state), one_step():
        return type(model).forward(model, *args, **kwargs)


def _slots(module: nn.Module) -> Iterator[tuple[object, str]]:
    """The places that may hold the innermost forward."""
    yield module, "forward"
    yield module, "_old_forward"
    for reference in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        yield reference, "forward"
        yield reference, "original_forward"


def _is_stock(forward: object, module: nn.Module) -> bool:
    return isinstance(forward, MethodType) and (forward.__self__, forward.__func__) == (
        module,
        type(module).forward,
    )


def is_ours(forward: object) -> bool:
    return (
        type(forward) is functools.partial
        and len(forward.args) == 2
        and type(forward.args[0]) is PatchState
    )


@functools.cache
def _signature(forward: Callable[..., Any]) -> inspect.Signature:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    # Annotations are dropped because not all of them can be pickled.
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def install(module: nn.Module, function: Callable[..., Any], state: PatchState) -> None:
    """Puts `function(state, module, ...)` in the stock forward's place, unless someone else has."""
    replacement: Any = functools.partial(function, state, module)
    replacement.__signature__ = _signature(type(module).forward)
    for holder, name in _slots(module):
        if _is_stock(getattr(holder, name, None), module):
            setattr(holder, name, replacement)


def is_installed(module: nn.Module) -> bool:
    return any(is_ours(getattr(holder, name, None)) for holder, name in _slots(module))


def remove(module: nn.Module) -> None:
    for holder, name in _slots(module):
        if not is_ours(getattr(holder, name, None)):
            continue
        if holder is module and name == "forward":
            delattr(module, name)
        else:
            setattr(holder, name, MethodType(type(module).forward, module))


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def untouched(module: nn.Module, stock_class: type) -> bool:
    """Whether calling `module` runs `stock_class.forward` and nothing else."""
    if type(module) is not stock_class or has_torch_hooks(module):
        return False
    return "forward" not in module.__dict__ or _is_stock(module.forward, module)
