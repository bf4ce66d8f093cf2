"""The order in which a feature map's axes lie in memory, from the outermost one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

Axes = tuple[int, ...]


def planar(rank: int) -> Axes:
    return tuple(range(rank))


def channels_last(rank: int) -> Axes:
    return (0, *range(2, rank), 1)


def axes_of(strides: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def dense_strides(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    strides, extent = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis] = extent
        extent *= max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int], axes: Axes) -> bool:
    due = dense_strides(shape, axes)
    return all(size == 1 or own == step for size, own, step in zip(shape, strides, due))


def arranged(x: Tensor, axes: Axes) -> Tensor:
    """`x`, or a copy of it, with exactly the strides of those axes."""
    strides = dense_strides(x.shape, axes)
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def looks_channels_last(x: Tensor) -> bool:
    """Whether PyTorch takes it for channels-last. That hangs on the strides of size-1 axes too."""
    return suggest_memory_format(x) != torch.contiguous_format
