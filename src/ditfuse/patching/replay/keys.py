"""What a graph is captured for: a call's shapes and Python arguments, and PyTorch's settings."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime import settings
from ditfuse.runtime.launch import VECTOR_BYTES
from ditfuse.runtime.overlap import is_plain

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)


class Unreplayable(Exception):
    """Says why a call cannot be replayed."""


class NotNow(Unreplayable):
    """Its cause may pass: it may lie in another thread, or in a shortage of memory."""


def describe(item: Any, tensors: list[Tensor]) -> Hashable:
    """All of `item` but its tensors' values. It appends each of those to `tensors`, once."""
    if isinstance(item, Tensor):
        if type(item) not in (Tensor, torch.nn.Parameter) or not is_plain(item):
            raise Unreplayable("it takes or returns a tensor that is not plain")
        place = next((i for i, known in enumerate(tensors) if known is item), len(tensors))
        tensors[place : place + 1] = [item]
        return place, item.dtype, item.shape, item.stride(), item.data_ptr() % VECTOR_BYTES
    if type(item) in _CONSTANTS:
        return repr(item)  # To Python, 1, 1.0 and True are equal.
    if isinstance(item, dict):
        return type(item), *((key, describe(own, tensors)) for key, own in item.items())
    if type(item) in (list, tuple):
        return type(item), *(describe(own, tensors) for own in item)
    raise Unreplayable(f"it takes or returns a {type(item).__name__}, which may change unseen")


def conditions(device: torch.device) -> Hashable:
    """Everything outside the model by which a kernel is picked.

    Where cuDNN's are picked by their time, each thread has its own.
    """
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocast
    return settings.everything(), modes, torch.backends.cudnn.benchmark and settings.this_thread()
