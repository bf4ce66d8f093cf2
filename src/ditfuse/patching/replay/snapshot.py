"""Notices any change that a captured graph would miss: to a model, or to the code that it ran.

A graph reads the weights' present values, but all else is as it was: which tensors, modules and
hooks there are, and every Python attribute. It is checked for each replay, so it is quick.

It keeps no tensor and no module alive. It says at once when one of those is freed.
"""

import gc
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter, is_not, ne
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch._C import DisableTorchFunctionSubclass, _InferenceMode

from ditfuse.patching.forwards import GRAPHS
from ditfuse.patching.record import RECORD
from ditfuse.patching.replay.adapters import NUMBERS, SELECTING, Adapters, is_lora
from ditfuse.patching.replay.code import LIBRARIES, Function, lookups
from ditfuse.runtime import guards

Lookup = tuple[dict[str, Any], str]

_NUMBERS = (bool, int, float, str)
_UNKEPT = object()
"""It stands in the place of a tensor or a module."""
_PLAIN = (Tensor, nn.Parameter)
_MODULE_PARTS = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_IDLE_IN_A_FORWARD = set(vars(nn.Module())) - _MODULE_PARTS


_AROUND_A_FORWARD = {
    *(GRAPHS, RECORD, "forward", "_original_forward", "_diffusers_hook", "_compiled_call_impl"),
    *("_forward_hooks", "_forward_pre_hooks", *_IDLE_IN_A_FORWARD - {"training"}),
}
_HEAP_TYPE = 1 << 9  # Other classes cannot be changed.


def _attributes(model: nn.Module) -> list[object]:
    """Without its hooks and wrappers, which have a state of their own and may refer back to it."""
    return [item for name, item in vars(model).items() if name not in _AROUND_A_FORWARD]


def _is_state(item: object) -> bool:
    return issubclass(type(item), (Tensor, nn.Module))


def _is_same_number(now: object, then: object) -> bool:
    return type(now) in _NUMBERS and (type(now), repr(now)) == (type(then), repr(then))


class _Still:
    """Plain attributes and files' names: thousands, which are read only after a write to one."""

    def __init__(self, whole: list[dict[str, Any]], names: list[Lookup]) -> None:
        self._whole, self._names = whole, names
        self._dicts = [*whole, *{id(space): space for space, _ in names}.values()]
        self._versions, self._items = [*map(guards.dict_version, self._dicts)], self._contents()

    def _contents(self) -> list[object]:
        attributes = itertools.chain.from_iterable(map(dict.values, self._whole))
        return [*map(len, self._whole), *attributes, *itertools.starmap(dict.get, self._names)]

    def holds(self) -> bool:
        versions = [*map(guards.dict_version, self._dicts)]
        if versions != self._versions:
            items = self._contents()
            changed = itertools.compress(zip(items, self._items), map(is_not, items, self._items))
            if len(items) != len(self._items) or not all(
                itertools.starmap(_is_same_number, changed)
            ):
                return False
            self._versions = versions
        return True


class _Search:
    """Finds the containers that hold a model's state."""

    def __init__(self, model: nn.Module, code: Iterable[Function]) -> None:
        self.views: list[Collection[object]] = []
        """Each container, or a live view of its values."""
        self.modules: list[nn.Module] = []
        self.objects: list[object] = []
        """All others that have attributes."""
        self.still: list[dict[str, Any]] = []
        """The dicts that hold no tensor or module, and nothing that an equal list may replace."""
        self.free: dict[int, list[int]] = {}
        """By the id of a view, its places that a LoRA's selection or scale may change."""
        self._seen = {id(model)}
        self._watch_class(type(model))
        self._watch_class(Tensor)
        self._descend_all(_attributes(model))
        self.lookups = [*lookups(code)]
        for space, name in self.lookups:
            if str(space.get("__name__")).startswith(LIBRARIES):
                self._descend_all([space[name]])

    def _is_new(self, item: object) -> bool:
        new = id(item) not in self._seen
        self._seen.add(id(item))
        return new

    def _watch_class(self, cls: type) -> None:
        """A monkeypatch replaces a method. A library's class may also hold a registry."""
        for base in filter(self._is_new, cls.__mro__[:-1]):
            if any(map(_is_state, vars(base).values())):
                self.views.append(vars(base).values())
            elif base.__flags__ & _HEAP_TYPE:
                self.still += gc.get_referents(vars(base))  # The dict behind that proxy.
            if base.__module__.startswith(LIBRARIES):
                self._descend_all(own for own in vars(base).values() if type(own) is dict)

    def _descend_all(self, items: Iterable[object]) -> None:
        for item in items:
            if isinstance(item, type):
                self._watch_class(item)
            elif item is not None and type(item) not in _NUMBERS and self._is_new(item):
                self._descend(item)

    def _descend(self, item: Any) -> None:
        home = type(item).__module__
        if isinstance(item, (ModuleType, FunctionType)) or home.startswith("ditfuse"):
            return
        own = getattr(item, "__dict__", None)
        if isinstance(item, Tensor):
            self._descend_all(vars(item).values() if type(item) not in _PLAIN else ())
        elif isinstance(item, nn.Module):
            self.modules.append(item)
            self._watch_class(type(item))
            skipped = _IDLE_IN_A_FORWARD
            if is_lora(item):
                self._watch_lora(vars(item))
                skipped = skipped | {*SELECTING, "scaling"}
            else:
                self._watch(vars(item), descend=False)
            self._descend_all(v for k, v in vars(item).items() if k not in skipped)
        else:
            if isinstance(item, (dict, list, set, tuple)):
                self._watch(item)
            self.objects += [item] * (own is not None)
            if own is not None and home.startswith(LIBRARIES):  # A config is a dict as well.
                self._watch_class(type(item))
                self._watch(own)
            elif own:
                self._watch(own, descend=False)

    def _watch_lora(self, own: dict[str, Any]) -> None:
        self.views.append(attributes := own.values())
        self.free[id(attributes)] = [*map([*own].index, SELECTING)]
        self.views += [own["scaling"].keys(), scalings := own["scaling"].values()]
        self.free[id(scalings)] = [
            at for at, value in enumerate(scalings) if type(value) in NUMBERS
        ]

    def _watch(self, container: Collection[Any], descend: bool = True) -> None:
        view = container.values() if isinstance(container, dict) else container
        is_plain = type(container) is dict or (isinstance(container, dict) and not container)
        if is_plain and not any(_is_state(item) or type(item) is list for item in view):
            self.still.append(container)  # type: ignore[arg-type]
        else:
            self.views.append(view)
        self._descend_all(view if descend else ())


class Snapshot:
    def __init__(
        self, model: nn.Module, code: dict[int, Function], on_loss: Callable[[object], object]
    ) -> None:
        found = _Search(model, code.values())
        self.code, self._views = code, found.views
        self.has_embeddings = any(isinstance(part, nn.Embedding) for part in model.modules())
        self._globals = [(space, name) for space, name in found.lookups if _is_state(space[name])]
        others = [(space, name) for space, name in found.lookups if not _is_state(space[name])]
        self._still = _Still(found.still, others)
        self._sizes, self.adapters = self._present_sizes(model), Adapters(model)
        # Beside a LoRA, a graph's key says which weights need gradients.
        self._layout_of = attrgetter(
            "dtype", "device", "shape", *["requires_grad"] * (not self.adapters)
        )
        starts = itertools.accumulate(self._sizes)
        self._free = {
            start + at
            for start, view in zip(starts, self._views)
            for at in found.free.get(id(view), ())
        }

        self._wrappers: list[int] = []
        """The places of the tensors that may keep their data in attributes."""
        items, places = self._contents(model), dict[int, int]()
        for place, item in enumerate(items):
            if isinstance(item, Tensor) and id(item) not in places:
                places[id(item)] = place
                if type(item) not in _PLAIN:
                    self._wrappers.append(place)
                    items += vars(item).values()
        self._pick_tensors, self._is_unkept = (
            guards.picker([*places.values()]),
            bytes(map(_is_state, items)),
        )
        self._items = [_UNKEPT if unkept else own for own, unkept in zip(items, self._is_unkept)]
        self._ids = self._ids_of_the_unkept(items)
        tensors = self._pick_tensors(items)
        # No subclass may answer for its tensor, and the guards must not see the inference mode.
        with DisableTorchFunctionSubclass(), _InferenceMode(False):
            self._addresses = [*map(Tensor.data_ptr, tensors)]
            self._layouts = [*map(self._layout_of, tensors)], [*map(Tensor.stride, tensors)]
            self._matchers = [guards.matcher(tensors)]
            storages = [x.untyped_storage() for x, at in zip(tensors, self._addresses) if at]
        # A weak reference to a tensor would keep `Module.to` from swapping it.
        self._storages = [weakref.ref(storage, on_loss) for storage in storages]
        self._memory = [*map(UntypedStorage.data_ptr, storages)]
        self._modules = [weakref.ref(module, on_loss) for module in found.modules]
        self._objects = found.objects
        self._classes = self._present_classes(model)

    def _present_classes(self, model: nn.Module) -> list[type]:
        modules = map(weakref.ref.__call__, self._modules)
        return [type(model), *map(type, modules), *map(type, self._objects)]

    def _present_sizes(self, model: nn.Module) -> list[int]:
        return [len(_attributes(model)), *map(len, self._views)]

    def _contents(self, model: nn.Module) -> list[Any]:
        items = [*_attributes(model), *itertools.chain.from_iterable(self._views)]
        items += itertools.starmap(dict.get, self._globals)
        for place in self._wrappers:
            items += getattr(items[place], "__dict__", {}).values() if place < len(items) else ()
        return items

    def _ids_of_the_unkept(self, items: list[Any]) -> list[int]:
        """An id stands for its tensor or module while that lives."""
        return [*map(guards.identity, itertools.compress(items, self._is_unkept))]

    def tensors(self, model: nn.Module) -> Iterable[Tensor]:
        return self._pick_tensors(self._contents(model))

    def has_its_memory(self) -> bool:
        """Whether all that a graph reads is still allocated. Then even a stale replay is safe."""
        storages = [storage for weak in self._storages if (storage := weak()) is not None]
        return [*map(UntypedStorage.data_ptr, storages)] == self._memory

    def holds(self, model: nn.Module) -> bool:
        if not self._still.holds() or self._present_sizes(model) != self._sizes:
            return False
        if self._present_classes(model) != self._classes:
            return False
        items = self._contents(model)
        differs = bytes(map(is_not, items, self._items))
        if len(items) != len(self._items) or self._ids_of_the_unkept(items) != self._ids:
            return False
        if differs != self._is_unkept and not self._is_equivalent(items, differs):
            return False
        tensors = self._pick_tensors(items)
        with DisableTorchFunctionSubclass(), _InferenceMode(False):
            return [*map(Tensor.data_ptr, tensors)] == self._addresses and self._has_layouts(
                tensors
            )

    def _has_layouts(self, tensors: Sequence[Tensor]) -> bool:
        """A matcher is quick, but also minds which tensors need gradients."""
        for place, matches in enumerate(self._matchers):
            if matches(*tensors):
                self._matchers.insert(0, self._matchers.pop(place))
                return True
        layouts = [*map(self._layout_of, tensors)], [*map(Tensor.stride, tensors)]
        if layouts != self._layouts:
            return False
        self._matchers = [guards.matcher(tensors), *self._matchers[:7]]
        return True

    def _is_equivalent(self, items: list[Any], differs: bytes) -> bool:
        """A number or a list may be another object, and a LoRA's selection and scalings others."""
        for place in [*itertools.compress(itertools.count(), map(ne, differs, self._is_unkept))]:
            now, then = items[place], self._items[place]
            is_free = place in self._free and not isinstance(now, Tensor)
            if is_free or _is_same_number(now, then):
                self._items[place] = now
            elif not (type(now) is type(then) is list and [*map(id, now)] == [*map(id, then)]):
                return False
        return True
