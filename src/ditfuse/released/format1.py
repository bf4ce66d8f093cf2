"""Format 1, in which a patched module's `forward` was `partial(function, PatchState, module)`.

Such a model drops those forwards, and is patched anew, when it is first called or examined.
"""

import functools
from types import MethodType
from typing import Any

from torch import nn

from ditfuse.patching import forwards, recipe
from ditfuse.patching.skipping import is_altered
from ditfuse.patching.state import Patch
from ditfuse.runtime.tally import Tally


class PatchState(Patch):
    __module__ = "ditfuse.models.forwards"
    active = True  # False after `unpatch`, for a forward that other code had wrapped.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tally" not in state:
            state["tally"] = Tally(state.pop("fused"), state.pop("reasons"))
        super().__setstate__(state)

    def adopt(self, model: nn.Module) -> None:
        _drop_old_forwards(model)
        super().adopt(model)

    def remove(self, model: nn.Module) -> None:
        _drop_old_forwards(model)
        self.active = False
        super().remove(model)


def _drop_old_forwards(model: nn.Module) -> None:
    for module in model.modules():
        for holder, name in forwards.slots(module):
            forward = getattr(holder, name, None)
            if type(forward) is not functools.partial or forward.func is not counted:
                continue
            if holder is module and name == "forward":
                delattr(module, name)
            else:
                setattr(holder, name, MethodType(type(module).forward, module))


def counted(state: PatchState, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for the function of a model, and for that of every recipe."""
    if state.active:
        state.adopt(module)
    return type(module).forward(module, *args, **kwargs)


class Recipe(recipe.Recipe):
    @property
    def forward(self) -> recipe.Recipe:
        return self


def install(module: nn.Module, forward: recipe.Recipe, state: Patch) -> None:
    forward.intercept()
    state.mark(module)


def untouched(module: nn.Module, stock_class: type) -> bool:
    return type(module) is stock_class and not is_altered(module)
