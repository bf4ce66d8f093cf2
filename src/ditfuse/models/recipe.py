"""A recipe is a fused forward for one stock class, and the conditions under which it may run."""

import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ditfuse.models import forwards
from ditfuse.models.fingerprint import fingerprint
from ditfuse.models.forwards import PatchState
from ditfuse.runtime.tally import note_fallback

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
        self._source, self._class_name = source.__name__.rpartition(".")[2], class_name
        self._reviewed = reviewed.split()
        self._processors = tuple(getattr(source, name, None) for name in processors)
        names = [f"{class_name}.forward", *(f"{name}.__call__" for name in processors), *restates]
        owners, attributes = zip(*(_place(source, name) for name in names))
        self._lookups = (owners, attributes, [None] * len(names))
        self._code: list[object] = []
        self._is_outdated = False
        self.outdated = torch.compiler.assume_constant_result(lambda: self._check_code())

    def __call__(self, fused: Forward) -> "Recipe":
        self._fused = fused
        parameters = inspect.signature(fused).parameters.values()
        self._keywords = frozenset(p.name for p in parameters if p.kind != p.POSITIONAL_ONLY)

        def forward(state: PatchState, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not state.active:
                return type(module).forward(module, *args, **kwargs)
            return forwards.within(state, self._run, module, args, kwargs)

        # pickle finds it by this name, and its own code object gives it its own compile cache.
        name = f"_{self._source}_{self._class_name}_forward"
        forward.__module__, forward.__qualname__ = fused.__module__, name
        forward.__code__ = forward.__code__.replace(co_name=name)
        forward.recipe = self  # type: ignore[attr-defined]
        self.forward = fused.__globals__[name] = forward
        return self

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reason := self._obstacle(module, args, kwargs):
            return as_stock(reason, module, *args, **kwargs)
        return self._fused(module, *args, **kwargs)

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

    def fingerprint(self) -> str:
        return fingerprint(map(getattr, *self._lookups))

    def _check_code(self) -> bool:
        """Cheap enough for every call, so that code replaced after `patch` is noticed too."""
        code = list(map(getattr, *self._lookups))
        if code != self._code:
            found = self.fingerprint()
            self._is_outdated, self._code = found not in self._reviewed, code
            if self._is_outdated:
                warnings.warn(
                    f"ditfuse leaves {self._class_name} unfused: its code (fingerprint {found}) is "
                    "not one that the recipe was checked against. A newer ditfuse may know it.",
                    RuntimeWarning,
                    stacklevel=4,
                )
        return self._is_outdated


def _place(source: ModuleType, name: str) -> tuple[object, str]:
    """The object that holds a named function, if this release has it, and its attribute."""
    module, _, path = name.rpartition(":")
    owner, _, attribute = path.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module or source.__name__}:{owner}"), attribute
    except (AttributeError, ImportError):
        return None, attribute


def _needs_gradients(module: nn.Module, args: object, kwargs: object) -> bool:
    if any(parameter.requires_grad for parameter in module.parameters()):
        return True
    return any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs))
    )


def may_bypass(module: nn.Module) -> bool:
    """Whether a kernel may do a module's work without the module being called. Notes why not."""
    forward: Any = module.forward
    if forwards.has_torch_hooks(module) or not forwards.is_ours(forward):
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
