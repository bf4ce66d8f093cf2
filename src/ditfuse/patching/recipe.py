"""A recipe is a fused forward for one stock class, and the conditions under which it may run."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from ditfuse.patching import forwards, steps
from ditfuse.patching.arguments import Signature, first_parameter
from ditfuse.patching.forwards import MARK, Method
from ditfuse.patching.skipping import Reviewed, constant_to_dynamo, has_torch_hooks
from ditfuse.patching.steps import Arguments, Keywords
from ditfuse.runtime.step import current_step, note_fallback

_RECIPES: dict[tuple[type, str], dict[type | None, "Recipe"]] = {}
"""Each method's recipes by the type of their attention processor, or under None if it has none."""


@constant_to_dynamo  # Under torch.compile, it is noted once while tracing.
def note(reason: str) -> None:
    note_fallback(reason)


@constant_to_dynamo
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

    A recipe for a kind of `layer` serves all of them that run in a patched model's step. They need
    no mark, so they may come and go after `patch`. That word names them in a report.
    """

    def __init__(
        self,
        source: ModuleType,
        class_name: str,
        *,
        restates: Sequence[str] = (),
        processors: Sequence[str] = (),
        inherited: bool = False,
        layer: str = "",
        **options: Any,
    ) -> None:
        restated = [*(f"{name}.__call__" for name in processors), *restates]
        super().__init__(source, class_name, restates=restated, **options)
        self.restates, self.processors = restates, processors
        self.inherited, self.layer = inherited or bool(layer), layer

    def __call__(self, fused: Method) -> "Recipe":
        self.fused, self.signature = fused, Signature(fused)
        self.first_keyword = first_parameter(getattr(self.owner, self.method, None))
        """Stock's name for the first argument. One recipe may serve classes that differ in it."""
        self._processor_classes = [*filter(None, map(vars(self.source).get, self.processors))]
        keys = self._processor_classes or [None]
        _RECIPES.setdefault((self.owner, self.method), {}).update(dict.fromkeys(keys, self))
        return self

    def may_replace(self, module: nn.Module) -> bool:
        """Whether another recipe may call `fused` in the module's place, which saves host time."""
        if type(module) is not self.stock_class or "forward" in module.__dict__:
            return False
        if has_torch_hooks(module) or module._compiled_call_impl or self.differs(module):
            return False
        return not self.processors or type(module.processor) in self._processor_classes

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
    differs = getattr(recipe.owner, recipe.method) is not recipe.sole and (
        recipe.differs(module) if recipe.methods else recipe.outdated()
    )
    if differs or not (type(module) is recipe.stock_class or recipe.inherited):
        return Declined("its code differs from the code that the recipe restates")
    if not args and recipe.first_keyword in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop(recipe.first_keyword),)
    transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or _is_any_autocast_enabled():
        return Declined(steps.mode_obstacle() or "")
    reason = recipe.signature.mismatch(args, kwargs)
    if torch.is_grad_enabled() and not (frozen or reason):
        reason = steps.gradient_obstacle(module, args, kwargs)
    return Declined(reason) if reason else recipe.fused(module, *args, **kwargs)


def _dispatcher(cls: Any, stock: Method, name: str) -> Method:
    recipes = _RECIPES[cls, name]
    layer = recipes[None].layer if None in recipes else ""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not layer and MARK not in self.__dict__:
            return stock(self, *args, **kwargs)
        step = None if is_dynamo_compiling() else current_step()
        if step is not None and step.fusing and getattr(cls, name) is forward:
            result = _attempt(recipes, self, args, kwargs, step.frozen)
        elif layer or (step is not None and step.fusing is not None):
            return stock(self, *args, **kwargs)  # Nothing is fused, or other code has our place.
        elif step is None or is_compiling():
            reason = _traced_device_obstacle(*steps.devices_of(args, kwargs))
            result = Declined(reason) if reason else _attempt(recipes, self, args, kwargs, False)
        else:
            return steps.run(self.__dict__[MARK], forward, self, args, kwargs, whole=False)
        if type(result) is not Declined:
            return result
        if result.reason:
            note(f"{layer or type(self).__name__}: {result.reason}")
        return stock(self, *args, **kwargs)

    return forward
