"""What every block of a step would make again, each of which costs the host microseconds.

Only views and constants are kept for the whole step. Views follow their tensor's values, so neither
a hook that edits a table in place nor the replay of a CUDA graph can leave them stale.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, is_
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ditfuse.runtime.overlap import is_plain
from ditfuse.runtime.step import current_step, within

Views = TypeVar("Views")

_needs_gradient = attrgetter("requires_grad")


def reused(make: Callable[..., Views], tensors: Sequence[Tensor], *options: object) -> Views:
    """`make(*tensors, *options)`, computed once in a step for the same tensors.

    `make` must only make views of them, or else depend on the options alone.
    """
    memo = None if is_dynamo_compiling() else current_step().memo
    if memo is None or any(map(_needs_gradient, tensors)):  # Each use is a term of its own.
        return make(*tensors, *options)
    if last := memo.get((make, options)):
        known, addresses, views = last
        if all(map(is_, tensors, known)) and [*map(Tensor.data_ptr, tensors)] == addresses:
            return views
    views = make(*tensors, *options)
    if all(map(is_plain, tensors)):
        memo[make, options] = tuple(tensors), [*map(Tensor.data_ptr, tensors)], views
    return views


def noted(key: object) -> Any:
    return (current_step().memo or {}).get(key)


@contextlib.contextmanager
def noting(key: object, value: object) -> Iterator[None]:
    """For a stretch of a step, `noted(key)` gives that value."""
    shared, outer = current_step().memo, noted(key)
    memo = {} if shared is None else shared
    with contextlib.nullcontext() if memo is shared else within(memo=memo):
        memo[key] = value
        try:
            yield
        finally:
            memo[key] = outer
