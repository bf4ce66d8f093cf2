"""Runs a call's PyTorch reference so that its results look like a kernel's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime.call import Call, Result


def without_autocast(function: Callable[..., list[Tensor]], call: Any, *rest: Any) -> list[Tensor]:
    """`function(call, *rest)`, out of autocast's reach: dtypes depend on an op's inputs alone."""
    if not torch._C._is_any_autocast_enabled() and (call[0].is_cuda or call[0].is_cpu):
        return function(call, *rest)
    device = call[0].device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return function(call, *rest)
    return function(call, *rest)


def evaluate(call: Call) -> list[Tensor]:
    return without_autocast(type(call).reference, call)


def laid_out(value: Tensor, result: Result) -> Tensor:
    """`value` with the strides that `result` promises."""
    if result.strides is None:
        return value.contiguous()
    if value.stride() == tuple(result.strides):
        return value
    return value.new_empty_strided(result.shape, result.strides).copy_(value)
