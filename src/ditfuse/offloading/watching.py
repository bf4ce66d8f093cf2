"""Notices any use of a tensor while it is uploaded, since an edit through `.data` leaves no trace.

A watched tensor has a subclass of its own class, until it is used for more than a plain fact.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_FACTS = (int, torch.dtype, torch.device, torch.Size)
_OWN_CLASSES: dict[type, type] = {}


def _use(
    cls: type, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    groups = (own if isinstance(own, (list, tuple)) else [own] for own in (*args, *kwargs.values()))
    watched = [own for group in groups for own in group if type(own) in _OWN_CLASSES]
    stop(watched)
    result = function(*args, **kwargs)
    if isinstance(result, _FACTS):
        start(watched)
    return result


@functools.cache
def _watching(cls: type) -> type:
    subclass = type(cls.__name__, (cls,), {"__torch_function__": classmethod(_use)})
    _OWN_CLASSES[subclass] = cls
    return subclass


def start(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.__class__ = _watching(_OWN_CLASSES.get(cls := type(tensor), cls))


def are_unused(tensors: Iterable[Tensor]) -> bool:
    return all(map(_OWN_CLASSES.__contains__, map(type, tensors)))


def stop(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if cls := _OWN_CLASSES.get(type(tensor)):
            tensor.__class__ = cls
