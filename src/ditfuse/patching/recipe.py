"""A recipe is a fused forward for one stock class, and the conditions under which it may run."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ditfuse.patching import forwards, steps
from ditfuse.patching.arguments import Signature, first_parameter
from ditfuse.patching.forwards import MARK, Method
from ditfuse.patching.skipping import Reviewed
from ditfuse.patching.steps import Arguments, Keywords, current_step
from ditfuse.runtime.tally import note_fallback

_RECIPES: dict[tuple[type, str], dict[type | None, "Recipe"]] = {}
"""Each method's recipes by the type of their attention processor, or under None if it has none."""


@torch.compiler.assume_constant_result  # Under torch.compile, it is noted once while tracing.
def note(reason: str) -> None:
    note_fallback(reason)


@torch.compiler.assume_constant_result
def _traced_device_obstacle(*devices: torch.device) -> str | None:
    return steps.device_obstacle(*devices)


def note_called(module: nn.Module) -> None:
    note(f"{type(module).__name__}: it has a hook or was replaced, so it is called on its own")


class Declined(NamedTuple):
    """What a recipe returns, before it has done anything, to hand its call to the stock forward."""

    reason: str
    """Empty if the call has nothing to fuse, so that it is no fallback."""


class Recipe(Reviewed):
    """Decorates a function that restates `class_name`'s forward, with the module first.

    It gets only calls that fit its signature and annotations. `processors` names the attention
    processors that it restates as well. With `inherited`, it serves subclasses too.
    """

    def __init__(
        self,
        source: ModuleType,
        class_name: str,
        *,
        reviewed: str,
        restates: Sequence[str] = (),
        processors: Sequence[str] = (),
        method: str = "forward",
        inherited: bool = False,
    ) -> None:
        restated = [*(f"{name}.__call__" for name in processors), *restates]
        super().__init__(source, class_name, reviewed=reviewed, restates=restated, method=method)
        self.inherited, self.restates, self.processor_names = inherited, restates, processors
        self._processors = [getattr(source, name) for name in processors if hasattr(source, name)]

    def __call__(self, fused: Method) -> "Recipe":
        self.fused, self.signature = fused, Signature(fused)
        self.first_keyword = first_parameter(getattr(self.owner, self.method, None))
        """Stock's name for the first argument. One recipe may serve classes that differ in it."""
        keys: list[type | None] = [*self._processors] or [None]
        _RECIPES.setdefault((self.owner, self.method), {}).update(dict.fromkeys(keys, self))
        return self

    def intercept(self) -> None:
        if self.stock_class is not None:
            forwards.intercept(self.owner, self.method, _dispatcher)


def _attempt(
    recipes: dict[Any, Recipe], module: Any, args: Arguments, kwargs: Keywords, frozen: bool
) -> Any:
    """The result of the recipe, or `Declined`."""
    recipe = recipes.get(None if None in recipes else type(module.processor))
    if recipe is None:
        return Declined(
            f"its processor is a {type(module.processor).__name__}, which has no recipe"
        )
    if not (type(module) is recipe.stock_class or recipe.inherited) or recipe.differs(module):
        return Declined("its code differs from the code that the recipe restates")
    if not args and recipe.first_keyword in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop(recipe.first_keyword),)
    reason = steps.mode_obstacle() or recipe.signature.mismatch(args, kwargs)
    if torch.is_grad_enabled() and not (frozen or reason):
        reason = steps.gradient_obstacle(module, args, kwargs)
    return Declined(reason) if reason else recipe.fused(module, *args, **kwargs)


def _dispatcher(cls: Any, stock: Method, name: str) -> Method:
    recipes = _RECIPES[cls, name]

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if MARK not in self.__dict__:
            return stock(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            reason = _traced_device_obstacle(*steps.devices_of(args, kwargs))
            result = Declined(reason) if reason else _attempt(recipes, self, args, kwargs, False)
        elif (step := current_step.get()) is None:
            return steps.run(self.__dict__[MARK], forward, self, args, kwargs, whole=False)
        elif step.idle or getattr(cls, name) is not forward:  # Other code has replaced ours.
            return stock(self, *args, **kwargs)
        else:
            result = _attempt(recipes, self, args, kwargs, step.frozen)
        if type(result) is not Declined:
            return result
        if result.reason:
            note(f"{type(self).__name__}: {result.reason}")
        return stock(self, *args, **kwargs)

    return forward


class LayerRecipe(Recipe):
    """A recipe for a kind of layer, which serves all of them that run in a patched model's step.

    They need no mark, so they may come and go after `patch`. `label` names them in a report.
    """

    def __init__(self, source: ModuleType, class_name: str, label: str, **options: Any) -> None:
        super().__init__(source, class_name, inherited=True, **options)
        self.label = label

    def intercept(self) -> None:
        if self.stock_class is not None:
            forwards.intercept(self.stock_class, self.method, _layer_dispatcher)


def _layer_dispatcher(cls: Any, stock: Method, name: str) -> Method:
    recipes: Any = _RECIPES[cls, name]

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = None if torch.compiler.is_compiling() else current_step.get()
        if step is None or step.idle or getattr(cls, name) is not forward:
            return stock(self, *args, **kwargs)
        result = _attempt(recipes, self, args, kwargs, step.frozen)
        if type(result) is not Declined:
            return result
        if result.reason:
            note_fallback(f"{recipes[None].label}: {result.reason}")
        return stock(self, *args, **kwargs)

    return forward
