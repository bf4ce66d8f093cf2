"""A recipe is a fused forward for one stock class, and the conditions under which it may run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ditfuse.patching import forwards
from ditfuse.patching.fingerprint import watch
from ditfuse.patching.forwards import PatchState
from ditfuse.runtime.tally import counting, current_tally, note_fallback

Forward = Callable[..., Any]


@torch.compiler.assume_constant_result  # Under torch.compile, it is noted once while tracing.
def note(reason: str) -> None:
    note_fallback(reason)


def note_called(module: nn.Module) -> None:
    note(f"{type(module).__name__}: it has a hook or was replaced, so it is called on its own")


def as_stock(reason: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    note(f"{type(module).__name__}: {reason}")
    return type(module).forward(module, *args, **kwargs)


class Recipe:
    """Decorates a function that restates `class_name`'s forward, with the module first.

    `restates` names the other stock functions that it stands in for, relative to `source` or as
    `module:name`. `processors` are the attention processors among them. `reviewed` holds the
    fingerprints of all that code for which the recipe is known to be right.
    """

    forward: Forward

    def __init__(
        self,
        source: ModuleType,
        class_name: str,
        *,
        reviewed: str,
        restates: Sequence[str] = (),
        processors: Sequence[str] = (),
    ) -> None:
        self.stock_class = getattr(source, class_name, None)
        self._name = f"_{source.__name__.rpartition('.')[2]}_{class_name}_forward"
        self._processors = tuple(getattr(source, name, None) for name in processors)
        names = [f"{class_name}.forward", *(f"{name}.__call__" for name in processors), *restates]
        self.outdated = torch.compiler.assume_constant_result(watch(source, names, reviewed))

    def __call__(self, fused: Forward) -> "Recipe":
        parameters = inspect.signature(fused).parameters.values()
        self._keywords = frozenset(p.name for p in parameters if p.kind != p.POSITIONAL_ONLY)

        def forward(state: PatchState, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not state.active:
                return type(module).forward(module, *args, **kwargs)
            if not torch.compiler.is_compiling() and current_tally.get() is not state:
                with counting(state):  # It was called from outside its model.
                    return forward(state, module, *args, **kwargs)
            if reason := self._obstacle(module, args, kwargs):
                return as_stock(reason, module, *args, **kwargs)
            return fused(module, *args, **kwargs)

        # pickle finds it by this name, and its own code object gives it its own compile cache.
        name = self._name
        forward.__module__, forward.__qualname__ = fused.__module__, name
        forward.__code__ = forward.__code__.replace(co_name=name)
        forward.recipe = self  # type: ignore[attr-defined]
        self.forward = fused.__globals__[name] = forward
        return self

    def _obstacle(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if type(module) is not self.stock_class or self.outdated():
            return "its code differs from the code that the recipe restates"
        if self._processors and type(module.processor) not in self._processors:
            return f"its processor is a {type(module.processor).__name__}, which has no recipe"
        if not self._keywords.issuperset(kwargs):
            unknown = ", ".join(keyword for keyword in kwargs if keyword not in self._keywords)
            return f"it was given {unknown}, which the recipe does not know"
        if torch._C._is_any_autocast_enabled():
            return "autocast is on, and changes where the stock code rounds"
        if torch.is_grad_enabled() and _needs_gradients(module, args, kwargs):
            return "gradients are needed"
        return None


def _needs_gradients(module: nn.Module, args: object, kwargs: object) -> bool:
    if any(parameter.requires_grad for parameter in module.parameters()):
        return True
    return any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs))
    )


def may_bypass(module: nn.Module, *, quiet: bool = False) -> bool:
    """Whether a module's work may be done without the module being called. Notes why not."""
    forward: Any = module.forward
    if forwards.has_torch_hooks(module) or not forwards.is_ours(forward):
        if not quiet:
            note_called(module)
        return False
    recipe = forward.func.recipe
    return type(module) is recipe.stock_class and not recipe.outdated()


@dataclass(frozen=True)
class Family:
    """The recipes of one model: `blocks` apply anywhere in it, and `parts` only inside those."""

    blocks: Sequence[Recipe]
    parts: Sequence[Recipe]

    def recipes_for(self, model: nn.Module) -> Iterator[tuple[nn.Module, Recipe]]:
        """Each module with the recipe of its class, or else of its nearest base."""
        inside = {recipe.stock_class: recipe for recipe in (*self.blocks, *self.parts)}

        def walk(parent: nn.Module, known: dict[Any, Recipe]) -> Iterator[tuple[nn.Module, Recipe]]:
            for module in parent.children():
                recipe = next((known[base] for base in type(module).__mro__ if base in known), None)
                if recipe:
                    yield module, recipe
                yield from walk(module, inside if recipe else known)

        return walk(model, {block.stock_class: block for block in self.blocks})
