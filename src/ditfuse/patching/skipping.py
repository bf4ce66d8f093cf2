"""Whether a recipe may do a module's work itself, without calling the module."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import repeat
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)

from ditfuse.patching.fingerprint import UNREADABLE, fingerprint_of, place
from ditfuse.patching.forwards import Method, is_class_forward, stock_of
from ditfuse.patching.recomputation import as_before

FAMILIAR_CODE = ("torch.nn.", "diffusers.", "transformers.", "peft.")
COLLECTING = "transformers.utils.output_capturing"
ALL_REVIEWED: list["Reviewed"] = []
REVIEWED: dict[object, "Reviewed"] = {}
"""Each class whose forward has been read."""

GLOBAL_HOOKS = (
    _global_forward_hooks,
    _global_forward_pre_hooks,
    _global_backward_hooks,
    _global_backward_pre_hooks,
)

_NORMS = ("layer_norm", "rms_norm", "group_norm", "normalize")
_CALL, _CALL_IMPL = nn.Module.__call__, nn.Module._call_impl

Function = TypeVar("Function")


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to load Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Reviewed:
    """A stock class whose forward, or other `method`, has been read for recipes to restate.

    `restates` names the other stock functions that this covers, relative to `source` or as
    `module:name`. `reviewed` holds the fingerprints of all that code that are known to be right.
    A copy holds only for as long as its `original` does. `quickly` restates the forward for a
    direct module, in less of the host's time.
    """

    def __init__(
        self,
        source: ModuleType,
        class_name: str,
        *,
        reviewed: str,
        restates: Sequence[str] = (),
        method: str = "forward",
        original: "Reviewed | None" = None,
        quickly: Method | None = None,
    ) -> None:
        self.stock_class: Any = getattr(source, class_name, None)
        self.method, self.source, self.quickly = method, source, quickly
        # A function of the file, which takes such a module first, may stand for a method.
        is_function = self.stock_class is not None and not hasattr(self.stock_class, method)
        self.owner: Any = source if is_function and hasattr(source, method) else self.stock_class
        self.names = [method if self.owner is source else f"{class_name}.{method}", *restates]
        self._fingerprints, self._original = reviewed.split(), original
        self._owners, self._attributes = zip(*(place(source, name) for name in self.names))
        if original is not None:
            self._owners += original._owners
            self._attributes += original._attributes
        self._checked: list[object] = []
        self._is_outdated = False
        self.sole: object = self
        """The method, once it is known to be right, if no other code matters.

        Dynamo must not read it, because a review during its trace would break its guard. It
        must still read the method, and so guard that.
        """

        @constant_to_dynamo
        def outdated() -> bool:
            """Whether the code has none of the fingerprints. It warns once for each such code."""
            code = [*map(getattr, self._owners, self._attributes, repeat(None))]
            return self._is_outdated if code == self._checked else self._review(code)

        self.outdated = outdated
        prefix = f"{class_name}."
        self.methods = [name.removeprefix(prefix) for name in restates if name.startswith(prefix)]
        ALL_REVIEWED.append(self)
        if method == "forward":
            REVIEWED[self.stock_class] = self

    def _review(self, code: list[object]) -> bool:
        count = len(self.names)
        is_new = [*map(stock_of, code[:count])] != [*map(stock_of, self._checked[:count])]
        found = fingerprint_of(self.source, self.names)
        is_unknown = found == UNREADABLE or found not in self._fingerprints
        self._is_outdated = is_unknown or (self._original is not None and self._original.outdated())
        self._checked = code
        self.sole = code[0] if len(code) == 1 and not self._is_outdated else self
        if is_unknown and is_new:
            warnings.warn(
                f"ditfuse leaves {self.names[0].partition('.')[0]} unfused: its code "
                f"(fingerprint {found}) is not one that the recipe was checked against. A "
                "newer ditfuse may know it.",
                RuntimeWarning,
                stacklevel=3,
            )
        return self._is_outdated

    @property
    def library(self) -> str:
        """A recipe's own file stands in for code that a library keeps in a table."""
        home = self.source.__name__.partition(".")[0]
        return self.names[-1].partition(".")[0] if home == "ditfuse" else home

    @property
    def places(self) -> Iterable[tuple[object, str]]:
        """Where the code lies that was read."""
        return zip(self._owners, self._attributes)

    def serving(self, module: nn.Module) -> "Reviewed":
        """The review that covers that module of its class."""
        return self

    def shortcut(self, module: nn.Module) -> Method:
        """The call of that module's direct one."""
        return self.quickly or self.stock_class.forward

    def differs(self, module: nn.Module) -> bool:
        """Whether the module would run other code than was read, through its class or its own."""
        for name in self.methods:
            if name in module.__dict__:
                return True
        return self.outdated()


def replaced_function() -> str | None:
    """Why no recipe may run, if other code has taken the place of a function that they restate."""
    for name in (*_NORMS, "silu", "gelu", "interpolate", "pad"):
        function = getattr(F, name)
        home = getattr(function, "__globals__", {}).get("__name__", "")
        is_eager = home.startswith("torch.") and not home.startswith("torch._dynamo")
        if not ((is_eager or type(function) is BuiltinFunctionType) and function.__name__ == name):
            return f"other code has replaced torch.nn.functional.{name}"
    return None


def class_of(module: object) -> type:
    """FSDP2 gives a module a subclass of its own, which only adds methods to manage its shards."""
    cls = module.__class__
    bases = cls.__bases__
    is_sharded = len(bases) == 2 and bases[0].__module__.startswith("torch.distributed.")
    return bases[1] if is_sharded and "forward" not in vars(cls) else cls


def only_collects(hook: object) -> bool:
    """Whether it is transformers' own hook, which hands a result to the model that returns it."""
    return getattr(hook, "__globals__", {}).get("__name__") == COLLECTING


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(GLOBAL_HOOKS)
    )


def hides_a_parameter(module: nn.Module) -> bool:
    """Recipes read a module's parameters, but its own code would find such an attribute first."""
    own = module.__dict__
    return ("weight" in own and "weight" in module._parameters) or (
        "bias" in own and "bias" in module._parameters
    )


def is_altered(module: nn.Module) -> bool:
    """Whether calling `module` runs a hook, or code that replaces what its class had."""
    if has_torch_hooks(module) or hides_a_parameter(module):
        return True
    if "forward" in module.__dict__ and not is_class_forward(module.forward, module):
        return True
    reviewed = REVIEWED.get(type(module))
    return reviewed is not None and reviewed.differs(module)


def runs_unknown_code(module: nn.Module) -> bool:
    parts = (module, module.__dict__.get("processor", module))
    return is_altered(module) or not all(
        type(p).__module__.startswith(FAMILIAR_CODE) for p in parts
    )


def may_skip(module: nn.Module, stock_class: Any) -> bool:
    """Whether calling `module` runs the reviewed forward of `stock_class`, and nothing else.

    A direct module's record has vouched for that. A real one is asked for each use.
    """
    if type(module) is not stock_class:
        return getattr(type(module), "restated", False) is stock_class is not None
    is_usual = stock_class.__call__ is _CALL and stock_class._call_impl is _CALL_IMPL
    if not (is_usual or is_compiling()):  # Tracers replace those, to note where they are.
        return False
    if (reviewed := REVIEWED.get(stock_class)) is None or module._compiled_call_impl:
        return False
    own = module.__dict__
    is_sole = stock_class.forward is (None if is_dynamo_compiling() else reviewed.sole)
    is_plain = is_sole and not ("forward" in own or "weight" in own or "bias" in own)
    is_hooked = has_torch_hooks(module) if is_plain else is_altered(module)
    return not (as_before(module, is_hooked) if torch.is_grad_enabled() else is_hooked)
