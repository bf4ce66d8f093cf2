"""`Record`: what a block is made of, so that one quick look vouches for all of its modules.

If only known code can run in a block, nothing can change during its call. Its recipe then gets
direct modules. Each shares all state with a real one, and is of a subclass whose children are plain
attributes and whose call goes straight to the work. Only `type` tells the two apart.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ditfuse.patching.forwards import Method, is_class_forward, is_ours, stock_of
from ditfuse.patching.privacy import forget_private
from ditfuse.patching.recomputation import as_before, is_recomputation
from ditfuse.patching.skipping import (
    FAMILIAR_CODE,
    GLOBAL_HOOKS,
    REVIEWED,
    hides_a_parameter,
    only_collects,
)
from ditfuse.runtime.guards import identity

RECORD = "_ditfuse_record"

_COMPILED_CALL = "_compiled_call_impl"
_HOOKS = ("_forward_pre_hooks", _COMPILED_CALL)
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


@functools.lru_cache(1024)
def _direct_class(
    cls: Any, call: Method, children: tuple[str, ...], is_reviewed: bool, inner: frozenset[type]
) -> type:
    members = {"__slots__": ("_modules", "_real", "_first_linear", *children), "__call__": call}
    members |= {
        "__class__": cls,
        "__module__": cls.__module__,
        "restated": cls if is_reviewed else None,
    }
    members["made_of"] = inner | {cls}
    return type(cls)(cls.__name__, (cls,), members)


def collect(module: Any, args: tuple[Any, ...], result: Any) -> Any:
    """Hands a direct module's result to transformers' own hooks, which are all that it can have."""
    for hook in module._forward_hooks.values():
        hook(module, args, result)
    return result


@functools.lru_cache(1024)
def _collecting(call: Method) -> Method:
    def collected(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return collect(module, args, call(module, *args, **kwargs))

    return collected


def _first_linear(children: dict[str, Any]) -> dict[str, Any] | None:
    """The attributes of the first linear in any of these direct modules."""
    found = (child._first_linear for child in children.values() if child is not None)
    return next(filter(None, found), None)


class _Places:
    """Pairs of a holder and a name, in two lists, so that `map` can look at them all."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.names: list[str] = []

    def add(self, holder: object, names: Iterable[str]) -> None:
        for name in names:
            self.holders.append(holder)
            self.names.append(name)

    def has_hooks(self) -> bool:
        return any(GLOBAL_HOOKS) or any(map(dict.get, self.holders, self.names))


class _Survey:
    """One look at a block. It holds no module, and no weight but through a module's own dicts."""

    def __init__(self, block: nn.Module) -> None:
        self.parts, self.code, self.detours = _Places(), _Places(), _Places()
        self.with_gradients = _Places()
        """The detours, and the backward hooks."""
        self.containers: list[dict[str, Any]] = []
        self._attributes = vars(block)
        self._kept: list[object] = []
        """An id stands for its object only while that lives. A module says when it dies."""
        self._is_known = True
        self._watch_code(nn.Module, "_call_impl")
        direct = self._direct(block, {None: None})
        self.direct = direct if self._is_known else None
        pairs = dict.fromkeys(zip(self.code.holders, self.code.names))
        self.code.holders, self.code.names = [own for own, _ in pairs], [name for _, name in pairs]
        self.with_gradients.holders += self.detours.holders
        self.with_gradients.names += self.detours.names
        self.found = self.look()

    def look(self) -> tuple[list[Any], ...]:
        parts = [*map(dict.get, self.parts.holders, self.parts.names)]
        code = [*map(getattr, self.code.holders, self.code.names, repeat(None))]
        # Offloading puts a gate around the block for some calls only, which is no change to it.
        count = len(self._attributes) - (_COMPILED_CALL in self._attributes)
        sizes = [count, *map(len, self.containers)]
        return [*map(identity, parts)], [*map(type, parts)], sizes, code

    def _keep(self, own: dict[str, Any], name: str) -> None:
        self.parts.add(own, [name])
        self._kept.append(own[name])

    def _watch_code(self, cls: type, *names: str) -> None:
        """A function is known by its globals, since `functools.wraps` copies its own names."""
        self.code.add(cls, names)
        spaces = (getattr(stock_of(getattr(cls, name)), "__globals__", {}) for name in names)
        homes = (cls.__module__, *(space.get("__name__", "") for space in spaces))
        self._is_known &= all(home.startswith(FAMILIAR_CODE) for home in homes)

    def _watch_call(self, module: nn.Module) -> Method:
        """Gives a function that does what the module's call does."""
        own, cls = vars(module), type(module)
        self._watch_code(cls, "__call__")
        self.detours.add(own, _HOOKS)
        self.with_gradients.add(own, _BACKWARD_HOOKS)
        if is_class_forward(own.get("forward"), module):  # A removed hook leaves that behind.
            self._keep(own, "forward")
        else:
            self.detours.add(own, ["forward"])
            self.parts.add(own, own.keys() & {"forward"})
        if cls in REVIEWED:
            reviewed = REVIEWED[cls].serving(module)
            for owner, name in reviewed.places:
                self.code.add(owner, [name])
            self._is_known &= not reviewed.differs(module)
            call = reviewed.shortcut(module)
        else:
            self._watch_code(cls, "forward")
            call = cls.forward
        # An attention of transformers hands itself to a function that users may register.
        self._is_known &= "config" not in own or call is not stock_of(cls.forward)
        # A layer of transformers may checkpoint. In older releases, its `__call__` does that.
        layers = [base for base in cls.__bases__ if base.__name__ == "GradientCheckpointingLayer"]
        self.detours.add(own, ["gradient_checkpointing"] * len(layers))
        is_usual = cls.__call__ in [base.__call__ for base in (nn.Module, *layers)]
        self._is_known &= (is_usual or call is nn.Module.forward) and not is_ours(call)
        is_collected = self._watch_forward_hooks(own, bool(layers) or "config" in own)
        return _collecting(call) if is_collected else call

    def _watch_forward_hooks(self, own: dict[str, Any], may_collect: bool) -> bool:
        """Whether it has only transformers' own, which a later call may install."""
        hooks = own["_forward_hooks"]
        self.containers += [hooks] * may_collect
        if may_collect and hooks and all(map(only_collects, hooks.values())):
            self._keep(own, "_forward_hooks")
            for key in hooks:
                self._keep(hooks, key)
            return True
        self.detours.add(own, ["_forward_hooks"])
        return False

    def _direct(self, module: Any, made: dict[Any, Any]) -> Any:
        if module in made:
            self._is_known &= module is None or made[module] is not None  # It may hold itself.
            return made[module]
        own, cls, is_block = vars(module), module.__class__, len(made) == 1
        made[module] = None
        self.containers += [own] * (not is_block)
        self._is_known &= not hides_a_parameter(module)
        if "processor" in own:
            self._keep(own, "processor")
            self._watch_code(type(module.processor), "__call__")
        call = cls.forward if is_block else self._watch_call(module)
        if module._modules:
            self.containers.append(module._modules)
            self._keep(own, "_modules")
            self.parts.add(module._modules, module._modules)
        children = {name: self._direct(child, made) for name, child in module._modules.items()}
        if self._is_known:
            names = (name for name in children if name.isidentifier() and name[0] != "_")
            slots = tuple(name for name in names if not hasattr(cls, name) and name not in own)
            inner = (type(child).made_of for child in children.values() if child is not None)
            kind = _direct_class(cls, call, slots, cls in REVIEWED, frozenset().union(*inner))
            made[module] = object.__new__(kind)
            values = {"__dict__": own, "_modules": children, "_real": weakref.ref(module)}
            values["_first_linear"] = own if cls is nn.Linear else _first_linear(children)
            for name, value in (*values.items(), *((name, children[name]) for name in slots)):
                object.__setattr__(made[module], name, value)
        return made[module]


class Record:
    """A block holds its own. It lets go of everything when one of the block's modules is freed."""

    def __init__(self, block: nn.Module) -> None:
        self.block = weakref.ref(block)
        self.survey: _Survey | None = None
        self._modules: list[weakref.ref[nn.Module]] = []

    def renew(self, block: nn.Module) -> _Survey:
        forget: Callable[[], Any] = weakref.WeakMethod(self._forget)
        self._modules = [weakref.ref(m, lambda _: (forget() or bool)()) for m in block.modules()]
        self.survey = survey = _Survey(block)
        return survey

    def _forget(self) -> None:
        self.survey = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the block makes its own."""
        return tuple, ()


def direct(block: nn.Module) -> Any:
    """What a recipe gets in the block's place: its direct module, or else the block itself."""
    record = block.__dict__.get(RECORD)
    survey = record.survey if record and record.block() is block else None
    if survey is None or survey.look() != survey.found:
        if is_compiling():  # An export must leave the block as it is.
            return block
        if not record or record.block() is not block:
            record = block.__dict__[RECORD] = Record(block)
        survey = record.renew(block)
    if not torch.is_grad_enabled():
        is_hooked = survey.detours.has_hooks()
    else:
        forget_private()
        is_hooked = not is_recomputation() and survey.with_gradients.has_hooks()
        is_hooked = as_before(record, is_hooked or survey.direct is None)
    return block if is_hooked or survey.direct is None else survey.direct


def real(module: Any) -> nn.Module:
    """What a recipe hands to code that may be a user's."""
    return module._real() if is_direct(module) else module


def is_direct(module: Any) -> bool:
    """Then no code but the recipes' and the libraries' sees what its modules are given or give."""
    return "restated" in type(module).__dict__


def has_only(module: Any, classes: frozenset[type]) -> bool:
    """Whether it is direct, and it and all modules in it are of those classes."""
    own = type(module).__dict__
    return "restated" in own and own["made_of"] <= classes
