"""Whether a recipe may do a module's work itself, without calling the module."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ditfuse.patching.fingerprint import watch
from ditfuse.patching.forwards import is_class_forward

FAMILIAR_CODE = ("torch.nn.", "diffusers.", "transformers.", "peft.")
ALL_REVIEWED: list["Reviewed"] = []
_REVIEWED: dict[object, "Reviewed"] = {}


class Reviewed:
    """A stock class whose forward, or other `method`, has been read for recipes to restate.

    `restates` names the other stock functions that this covers, relative to `source` or as
    `module:name`. `reviewed` holds the fingerprints of all that code that are known to be right.
    """

    def __init__(
        self,
        source: ModuleType,
        class_name: str,
        *,
        reviewed: str,
        restates: Sequence[str] = (),
        method: str = "forward",
    ) -> None:
        self.stock_class: Any = getattr(source, class_name, None)
        self.method, self.source = method, source
        # A function of the file, which takes such a module first, may stand for a method.
        is_function = self.stock_class is not None and not hasattr(self.stock_class, method)
        self.owner: Any = source if is_function and hasattr(source, method) else self.stock_class
        names = [method if self.owner is source else f"{class_name}.{method}", *restates]
        self.names = names
        self.outdated = torch.compiler.assume_constant_result(watch(source, names, reviewed))
        prefix = f"{class_name}."
        self._methods = [name.removeprefix(prefix) for name in restates if name.startswith(prefix)]
        ALL_REVIEWED.append(self)
        if method == "forward":
            _REVIEWED[self.stock_class] = self

    @property
    def library(self) -> str:
        """A recipe's own file stands in for code that a library keeps in a table."""
        home = self.source.__name__.partition(".")[0]
        return self.names[-1].partition(".")[0] if home == "ditfuse" else home

    def differs(self, module: nn.Module) -> bool:
        """Whether the module would run other code than was read, through its class or its own."""
        for name in self._methods:
            if name in module.__dict__:
                return True
        return self.outdated()


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_altered(module: nn.Module) -> bool:
    """Whether calling `module` runs a hook, or code that replaces what its class had."""
    if has_torch_hooks(module):
        return True
    if "forward" in module.__dict__ and not is_class_forward(module.forward, module):
        return True
    reviewed = _REVIEWED.get(type(module))
    return reviewed is not None and reviewed.differs(module)


def runs_unknown_code(module: nn.Module) -> bool:
    parts = (module, module.__dict__.get("processor", module))
    return is_altered(module) or not all(
        type(p).__module__.startswith(FAMILIAR_CODE) for p in parts
    )


def may_skip(module: nn.Module, stock_class: type) -> bool:
    """Whether calling `module` runs the reviewed forward of `stock_class`, and nothing else."""
    return type(module) is stock_class and stock_class in _REVIEWED and not is_altered(module)
