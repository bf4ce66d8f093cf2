"""What users have stored: how a patched model is pickled, and the names that old pickles use."""

import copyreg
import functools
import importlib
import sys
from collections import Counter
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from ditfuse.ops.head import qk_norm_rope
from ditfuse.ops.row import modulate, plain_norms
from ditfuse.patching import copies, forwards, patcher, reporting, search
from ditfuse.patching.family import TABLE
from ditfuse.patching.patch import Patch
from ditfuse.patching.replay.graphs import MOST_GRAPHS, Graphs
from ditfuse.runtime import step
from ditfuse.runtime.tally import Tally

FORMAT = 3


def _restore(version: int, options: dict[str, Any], classes: list[type]) -> Any:
    """The one name of ours in a patched model's pickle. It holds no graph."""
    if version > FORMAT:
        raise ValueError(f"this pickle has ditfuse's format {version}; upgrade ditfuse to open it")
    if options.get("graphs"):
        return Graphs(options.get("most", MOST_GRAPHS), options.get("frozen", False))
    tally = Tally(options["fused"], Counter(options["reasons"]))
    kind = _Format1Patch if options.get("has_old_forwards") else Patch
    return kind(options["exact"], tally, options["warned"]).for_classes(classes)


_restore.__module__ = "ditfuse"


def _reduced(patch: Patch) -> tuple[Any, ...]:
    options: dict[str, Any] = {"exact": patch.exact, "warned": patch.warned}
    options |= {"fused": patch.tally.fused, "reasons": dict(patch.tally.reasons)}
    options |= {"has_old_forwards": True} if isinstance(patch, _Format1Patch) else {}
    return _restore, (FORMAT, options, patch.classes)


def _reduced_graphs(graphs: Graphs) -> tuple[Any, ...]:
    return _restore, (FORMAT, {"graphs": True, "most": graphs.most, "frozen": graphs.frozen}, [])


def _class_of(family: str) -> type:
    """Format 2 names a row of the table, or the copy of one in another file as `row@file`."""
    name, _, file = {"pixels": "output.pixels"}.get(family, family).partition("@")
    found = search.family_in(TABLE[name])
    found = copies.copy_of(found, importlib.import_module(file)) if file else found
    return found.blocks[0].stock_class


class _Format2Patch(Patch):
    def __setstate__(self, state: dict[str, Any]) -> None:
        tally = state.get("tally") or Tally(state["fused"], state["reasons"])
        Patch.__init__(self, state["exact"], tally, state.get("warned", False))
        classes = [*map(_class_of, state.get("families", ())), state.get("model_class")]
        self.for_classes([*filter(None, classes)])


class _Format1Patch(_Format2Patch):
    """A patched module's `forward` was `partial(function, patch, module)`.

    Such a model drops those forwards, and is patched anew, when it is first called.
    """

    active = True  # False after `unpatch`, for a forward that other code had wrapped.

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


def counted(patch: _Format1Patch, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for format 1's function of a model, and for that of every recipe."""
    if patch.active:
        patch.adopt(module)
    return type(module).forward(module, *args, **kwargs)


def _old_recipe(name: str) -> object:
    if not name.endswith("_forward"):
        raise AttributeError(name)
    return counted


_RECIPE_FILES = "flux flux2 hunyuan_video ltx2 qwen_image sd3 shared wan z_image"
_OLD_NAMES: dict[str, dict[str, Any]] = {
    **{f"models.{name}": {"__getattr__": _old_recipe} for name in _RECIPE_FILES.split()},
    "models.forwards": {"PatchState": _Format1Patch, "counted": counted},
    "models.patcher": vars(patcher) | vars(reporting),
    "ops.modulation": vars(modulate),
    "ops.normalization": vars(plain_norms),
    "ops.rotary": vars(qk_norm_rope),
    "patching.state": {"Patch": _Format2Patch},
    "runtime.tally": {"counting": step.counting},
}

for _path, _names in _OLD_NAMES.items():
    _module = sys.modules.setdefault(f"ditfuse.{_path}", ModuleType(f"ditfuse.{_path}"))
    vars(_module).update(_names | {"__name__": _module.__name__})
for _kind in (Patch, _Format1Patch, _Format2Patch):
    copyreg.pickle(_kind, _reduced)
copyreg.pickle(Graphs, _reduced_graphs)
