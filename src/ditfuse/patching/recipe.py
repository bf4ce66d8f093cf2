"""A recipe is a fused forward for one stock class, and the conditions under which it may run."""

import functools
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
from ditfuse.patching.recomputation import earlier_step, note_call
from ditfuse.patching.record import direct, real
from ditfuse.patching.skipping import Reviewed, class_of, constant_to_dynamo
from ditfuse.patching.steps import Arguments, Keywords
from ditfuse.runtime.step import Step, current_step, note_fallback, resumed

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

    def note(self, layer: str, module: object) -> None:
        if self.reason:
            note(f"{layer or type(module).__name__}: {self.reason}")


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

    def serving(self, module: nn.Module) -> "Recipe":
        return _RECIPES[self.owner, self.method].get(type(vars(module).get("processor")), self)

    def shortcut(self, module: nn.Module) -> Method:
        forward = self.stock_class.forward
        if not (self.layer or MARK in vars(module)):
            return forwards.stock_of(forward)
        fits = not self.processors or type(module.processor) in self._processor_classes
        return self.directly if fits and forwards.is_ours(forward) else forward

    def run(self, module: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Its result, or `Declined`."""
        if not args and self.first_keyword in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop(self.first_keyword),)
        reason = self.signature.mismatch(args, kwargs)
        return Declined(reason) if reason else self.fused(module, *args, **kwargs)

    @functools.cached_property
    def directly(self) -> Method:
        """The call of a direct module, whose record has vouched for all but the arguments."""

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = self.run(module, args, kwargs)
            if type(result) is not Declined:
                return result
            result.note(self.layer, module)
            if "config" in module.__dict__:  # It may hand itself to a function of the user's.
                module = real(module)
            return forwards.stock_of(self.stock_class.forward)(module, *args, **kwargs)

        return call

    def intercept(self) -> None:
        if self.stock_class is not None:
            forwards.intercept(self.owner, self.method, _dispatcher)


def _attempt(
    recipes: dict[Any, Recipe], module: Any, args: Arguments, kwargs: Keywords, step: Step | None
) -> Any:
    """The result of the recipe, or `Declined`."""
    recipe = recipes.get(None if None in recipes else type(module.processor))
    if recipe is None:
        return Declined(
            f"its processor is a {type(module.processor).__name__}, which has no recipe"
        )
    is_sole = getattr(recipe.owner, recipe.method) is (None if step is None else recipe.sole)
    differs = not is_sole and (recipe.differs(module) if recipe.methods else recipe.outdated())
    # To the Dynamo of torch 2.11, the `__class__` of a class that is allowed in graphs is another.
    is_known = type(module) is recipe.stock_class or recipe.inherited
    if differs or not (is_known or class_of(module) is recipe.stock_class):
        return Declined("its code differs from the code that the recipe restates")
    transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
    if (transformed or _is_any_autocast_enabled()) and (reason := steps.mode_obstacle()):
        return Declined(reason)
    # A compiler would differentiate the references, and not with autograd's bits.
    may_start = torch.is_grad_enabled() and not (step and (step.frozen or step.trains))
    if may_start and (reason := steps.gradient_obstacle(module, args, kwargs)):
        return Declined(reason)
    if not (step and recipe.method == "forward" and module._modules):
        return recipe.run(module, args, kwargs)
    if step.graphs is None or recipe.layer:
        return recipe.run(direct(module), args, kwargs)
    # A graph's snapshot sees all that the record would.
    if not step.graphs.has_some_for(module) and direct(module) is module:
        return recipe.run(module, args, kwargs)
    devices = (tensor.device for tensor in steps.tensors_in(args, kwargs.values()))
    return step.graphs.run_block(
        module, lambda a, k: recipe.directly(direct(module), *a, **k), devices, args, kwargs
    )


def _dispatcher(cls: Any, stock: Method, name: str) -> Method:
    recipes = _RECIPES[cls, name]
    layer = recipes[None].layer if None in recipes else ""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not layer and MARK not in self.__dict__:
            return stock(self, *args, **kwargs)
        step = None if is_dynamo_compiling() else current_step()
        if step is not None and torch.is_grad_enabled() and isinstance(self, nn.Module):
            if not step.has_ended and (earlier := earlier_step(self, step)):
                return resumed(earlier, forward, self, *args, **kwargs)
            if step.fusing is not None:
                note_call(self, step.later or step)
        if step is not None and step.fusing and getattr(cls, name) is forward:
            result = _attempt(recipes, self, args, kwargs, step)
        elif layer or (step is not None and step.fusing is not None):
            return stock(self, *args, **kwargs)  # Nothing is fused, or other code has our place.
        elif step is None or is_compiling():
            reason = _traced_device_obstacle(*steps.devices_of(args, kwargs))
            result = Declined(reason) if reason else _attempt(recipes, self, args, kwargs, None)
        else:
            return steps.run(self.__dict__[MARK], forward, self, args, kwargs, whole=False)
        if type(result) is not Declined:
            return result
        result.note(layer, self)
        return stock(self, *args, **kwargs)

    return forward
