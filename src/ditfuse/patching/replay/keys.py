"""What a graph is captured for: a call's shapes and Python arguments, and PyTorch's settings."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime import settings
from ditfuse.runtime.launch import VECTOR_BYTES
from ditfuse.runtime.overlap import is_plain

_CONSTANTS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}


class Unreplayable(Exception):
    """Says why a call cannot be replayed."""


class NotNow(Unreplayable):
    """Its cause may pass: it may lie in another thread, or in a shortage of memory."""


def _is_cache(item: object) -> bool:
    """The libraries' caches of keys and values, which are nothing but their attributes."""
    home, name = type(item).__module__, type(item).__name__
    return home == "transformers.cache_utils" or (home.startswith("diffusers.") and "KV" in name)


def describe(item: Any, found: list[Any]) -> Any:
    """All of `item` but its tensors' values. It appends each tensor and cache to `found`, once."""
    kind = type(item)
    if kind in _CONSTANTS or isinstance(item, type):
        return repr(item)  # To Python, 1, 1.0 and True are equal.
    if kind is list or kind is tuple:
        return kind, *[describe(own, found) for own in item]
    if isinstance(item, dict):
        values = [None if own is None else describe(own, found) for own in item.values()]
        return kind, *item, *values
    if kind is slice:
        return kind, describe((item.start, item.stop, item.step), found)
    if not (isinstance(item, Tensor) or _is_cache(item)):
        raise Unreplayable(f"it takes or returns a {kind.__name__}, which may change unseen")
    for place, known in enumerate(found):
        if known is item:
            return place
    found.append(item)
    if not isinstance(item, Tensor):
        return kind, describe(vars(item), found)
    if not is_plain(item):
        raise Unreplayable("it takes or returns a tensor that is not plain")
    return item.dtype, item.shape, item.stride(), item.data_ptr() % VECTOR_BYTES


def rebuilt(item: Any, made: dict[int, Any], tensor: Callable[[Tensor], Any]) -> Any:
    """A copy of what `describe` accepts. `made` has the tensors and caches so far, by id."""
    if id(item) in made:
        return made[id(item)]
    if isinstance(item, Tensor):
        return made.setdefault(id(item), tensor(item))
    if type(item) in (list, tuple):
        return type(item)([rebuilt(own, made, tensor) for own in item])
    if isinstance(item, dict):
        values = {key: rebuilt(own, made, tensor) for key, own in item.items()}
        return values if type(item) is dict else type(item)(**values)
    if _is_cache(item):
        made[id(item)] = other = object.__new__(type(item))
        vars(other).update(rebuilt(vars(item), made, tensor))
        return other
    return item


def conditions(device: torch.device) -> Hashable:
    """Everything outside the model by which a kernel is picked.

    Where cuDNN's are picked by their time, each thread has its own.
    """
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast
    return settings.everything(), modes, torch.backends.cudnn.benchmark and settings.this_thread()
