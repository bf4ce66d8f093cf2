"""Checks and allocates tensors with the C++ helpers of PyTorch's compiled graphs.

They are several times faster than Python, but private, so each has a plain twin for a PyTorch
that lacks it.
"""

import functools
from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime.call import Result


def _private(name: str) -> Any:
    return getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), name, None)


identity: Callable[[object], int] = object.__hash__
"""As `id`, which also runs each audit hook. filelock installs one that is written in Python."""


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the items at those places of a tuple, as a tuple even if there is only one."""
    start = places[0] if places else 0
    if list(places) == list(range(start, start + len(places))) and not start < 0 <= places[-1]:
        return itemgetter(slice(start, (start + len(places) or None) if places else 0))
    return itemgetter(*places)


def _traits(tensor: Any) -> object:
    if not isinstance(tensor, Tensor):
        return None
    kind = type(tensor), torch._C._dispatch_keys(tensor).raw_repr(), tensor.requires_grad
    return kind, tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Says whether its arguments are tensors like these.

    That covers type, dispatch keys, dtype, device, requires_grad, shape and strides.
    """
    guard_type = _private("TensorGuards")
    if guard_type is None or not tensors:
        traits = [*map(_traits, tensors)]
        return lambda *others: [*map(_traits, others)] == traits
    guard = functools.partial(guard_type, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    places: dict[int, int] = {}
    first = [places.setdefault(identity(own), place) for place, own in enumerate(tensors)]
    if len(places) == len(tensors):
        return guard(*tensors).check
    # The guard would reject a repeated tensor, so it gets each one once.
    distinct, repeated = picker([*places.values()]), itemgetter(*first)
    check = guard(*distinct(tensors)).check
    return lambda *others: all(map(is_, others, repeated(others))) and check(*distinct(others))


dict_version: Callable[[dict[Any, Any]], object] = _private("dict_version") or (lambda _: object())
"""It is equal to an earlier one only if the dict has not been written to since."""


def allocator(result: Result, device: torch.device) -> Callable[[], Tensor]:
    """Makes an empty result. On a GPU, that must be the current device."""
    shape = tuple(result.shape)
    strides = tuple(result.strides or torch.empty(shape, device="meta").stride())
    if device.type == "cuda" and (empty := _private("_empty_strided_cuda")):
        return functools.partial(empty, shape, strides, result.dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=result.dtype, device=device)
