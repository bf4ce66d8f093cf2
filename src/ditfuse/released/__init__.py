"""Keeps alive what released pickles and the released manual name. No other code does that.

Importing it loads none of the targets, so that `import ditfuse` stays light.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from ditfuse import models

_MOVED = {
    "models.fingerprint": "patching.fingerprint",
    "models.forwards": "released.format1",
    "models.patcher": "patching.patcher",
    "models.recipe": "released.format1",
    "ops.modulation": "ops.row.modulate",
    "ops.normalization": "ops.row.plain_norms",
    "ops.rotary": "ops.head.qk_norm_rope",
}


class _OldPath(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        target = _MOVED[self.__name__.removeprefix("ditfuse.")]
        return getattr(importlib.import_module(f"ditfuse.{target}"), name)


def _old_recipe_forward(name: str) -> object:
    """Format 1 names a function for each recipe, such as `_activations_GELU_forward`."""
    if not (name.startswith("_") and name.endswith("_forward")):
        raise AttributeError(name)
    return importlib.import_module("ditfuse.released.format1").counted


class _RecipePackage(ModuleType):
    """Python sets each file of recipes on this package once it is imported."""

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is ModuleType:
            vars(value).setdefault("__getattr__", _old_recipe_forward)
        super().__setattr__(name, value)


models.__class__ = _RecipePackage
sys.modules.update({f"ditfuse.{path}": _OldPath(f"ditfuse.{path}") for path in _MOVED})
