"""Puts a function of ours around the calls of modules, where no hook or copy can see it.

It takes the place of a module's compiled call. So it lies outside that module's hooks and outside
its compiled graph, and PyTorch leaves it out of copies and pickles.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

Around = Callable[..., Any]
"""It is given the module, what would have been called, and that call's arguments."""

_CALL = "_compiled_call_impl"


class Gate:
    def __init__(
        self, module: nn.Module, around: Around, inner: Any, name: str = "_call_impl"
    ) -> None:
        """Without an `inner` function, it stands before the method of that name."""
        self._module, self._around = weakref.ref(module), around
        self.inner, self._name = inner, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A graph cannot hold weights that move.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        module = self._module()
        method = self.inner or functools.partial(getattr(type(module), self._name), module)
        return self._around(module, method, *args, **kwargs)


def put(module: nn.Module, around: Around, name: str = _CALL) -> None:
    own = vars(module)
    if type(own.get(name)) is not Gate:
        own[name] = Gate(module, around, own.get(name), "_call_impl" if name == _CALL else name)


def remove(module: nn.Module, name: str = _CALL) -> None:
    own = vars(module)
    if type(gate := own.get(name)) is Gate:
        del own[name]
        if gate.inner is not None:
            own[name] = gate.inner


def _cache_of(block: nn.Module) -> Any:
    """Where a step cache keeps the forward that it may skip, if nothing else is around that."""
    references: Any = getattr(vars(block).get("_diffusers_hook"), "_fn_refs", ())
    is_alone = not (block._forward_hooks or block._forward_pre_hooks or block._compiled_call_impl)
    skips = len(references) == 1 and references[0].original_forward is not None
    return references[0] if is_alone and skips else None


@contextlib.contextmanager
def around(blocks: Iterable[nn.Module], function: Around) -> Iterator[None]:
    """A block that a cache skips does not reach `function`, and so needs no upload."""
    caches = {block: _cache_of(block) for block in blocks}
    try:
        for block, cache in caches.items():
            if cache is None:
                remove(block)
                put(block, function)
            elif type(cache.original_forward) is not Gate:
                cache.original_forward = Gate(block, function, cache.original_forward)
        yield
    finally:
        for block, cache in caches.items():
            remove(block)
            if cache is not None and type(cache.original_forward) is Gate:
                cache.original_forward = cache.original_forward.inner
