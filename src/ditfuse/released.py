"""Keeps alive the paths that released pickles and the released manual name. Nothing else may.

Importing it loads none of their targets, so that `import ditfuse` stays light.
"""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "models.fingerprint": "patching.fingerprint",
    "models.forwards": "patching.forwards",
    "models.patcher": "patching.patcher",
    "models.recipe": "patching.recipe",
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


sys.modules.update({f"ditfuse.{path}": _OldPath(f"ditfuse.{path}") for path in _MOVED})
