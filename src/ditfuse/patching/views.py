"""Views that every block of a step would make again, each of which costs the host microseconds.

Only views and constants are kept. Views follow their tensor's values, so neither a hook that edits
a table in place nor the replay of a CUDA graph can leave them stale.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor

from ditfuse.runtime.operator import is_plain

Views = TypeVar("Views")

_kept: ContextVar[dict[object, Any] | None] = ContextVar("ditfuse_views", default=None)


@contextlib.contextmanager
def one_step() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def reused(make: Callable[..., Views], tensors: Sequence[Tensor], *options: object) -> Views:
    """`make(*tensors, *options)`, computed once in a step for the same tensors.

    `make` must only make views of them, or else depend on the options alone.
    """
    kept = None if torch.compiler.is_compiling() else _kept.get()
    if kept is None:
        return make(*tensors, *options)
    if last := kept.get((make, options)):
        known, addresses, views = last
        if all(map(is_, tensors, known)) and list(map(Tensor.data_ptr, tensors)) == addresses:
            return views
    views = make(*tensors, *options)
    if all(map(is_plain, tensors)):
        kept[make, options] = tuple(tensors), list(map(Tensor.data_ptr, tensors)), views
    return views
