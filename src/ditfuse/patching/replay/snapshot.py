"""Notices any change to a model that a captured graph would miss.

A graph reads the weights' present values, but all else is as it was: which tensors, modules and
hooks there are, and every Python attribute. It is checked for each replay, so it is quick.
"""

import contextlib
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.patching.forwards import GRAPHS
from ditfuse.runtime import guards

_LIBRARIES = ("diffusers.", "transformers.", "peft.", "torchao.")
_NUMBERS = (bool, int, float, str)
_MODULE_PARTS = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_IDLE_IN_A_FORWARD = set(vars(nn.Module())) - _MODULE_PARTS


def _attributes(model: nn.Module) -> list[object]:
    """The model holds its snapshot. A reference back would keep both until a collection."""
    return [item for name, item in vars(model).items() if name != GRAPHS]


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """No subclass may answer for its tensor, and the guards must not see the inference mode."""
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
        yield


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._views: list[Collection[object]] = []
        """Each container in the model, or a live view of its values."""
        self.has_embeddings = any(isinstance(part, nn.Embedding) for part in model.modules())
        self._seen = {id(model)}
        self._watch_class(type(model))
        self._descend_all(_attributes(model))
        if dispatch := sys.modules.get("diffusers.models.attention_dispatch"):
            self._watch_class(dispatch._AttentionBackendRegistry)
        self._items, self._sizes = self._contents(model), [*map(len, self._views)]
        with _plainly():
            self._addresses = [*map(Tensor.data_ptr, self.tensors)]
            self._has_layouts = guards.matcher(self.tensors) if self.tensors else None

    def _is_new(self, item: object) -> bool:
        new = id(item) not in self._seen
        self._seen.add(id(item))
        return new

    def _watch_class(self, cls: type) -> None:
        """A monkeypatch replaces a method, or a function of the class's file."""
        for base in cls.__mro__[:-1]:
            for owner in filter(self._is_new, (base, sys.modules.get(base.__module__, base))):
                self._views.append(vars(owner).values())

    def _descend_all(self, items: Iterable[object]) -> None:
        for item in items:
            if item is not None and type(item) not in _NUMBERS and self._is_new(item):
                self._descend(item)

    def _descend(self, item: Any) -> None:
        if isinstance(item, Tensor):
            self.tensors.append(item)
            if type(item) not in (Tensor, nn.Parameter):  # It may keep its data in attributes.
                self._watch(vars(item).values())
        elif isinstance(item, (dict, list, set, tuple)):
            self._watch(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, nn.Module):
            self._watch_class(type(item))
            self._views.append(vars(item).values())
            self._descend_all(v for k, v in vars(item).items() if k not in _IDLE_IN_A_FORWARD)
        elif type(item).__module__.startswith(_LIBRARIES):
            self._watch_class(type(item))
            self._watch(getattr(item, "__dict__", {}).values())

    def _watch(self, view: Collection[object]) -> None:
        self._views.append(view)
        self._descend_all(view)

    def _contents(self, model: nn.Module) -> list[object]:
        return [*_attributes(model), *itertools.chain.from_iterable(self._views)]

    def has_its_memory(self) -> bool:
        """Whether its tensors lie where they did. Then even a stale replay reads valid memory."""
        with _plainly():
            unmoved = [*map(Tensor.data_ptr, self.tensors)] == self._addresses
            return unmoved and (self._has_layouts is None or self._has_layouts(self.tensors))

    def has_its_contents(self, model: nn.Module) -> bool:
        """A number may be another object, as a LoRA's scale is after each step."""
        items = self._contents(model)
        if len(items) != len(self._items) or [*map(len, self._views)] != self._sizes:
            return False
        for place in itertools.compress(itertools.count(), map(is_not, items, self._items)):
            now, then = items[place], self._items[place]
            if type(now) not in _NUMBERS or type(now) is not type(then) or repr(now) != repr(then):
                return False
        return True

    def holds(self, model: nn.Module) -> bool:
        return self.has_its_memory() and self.has_its_contents(model)
