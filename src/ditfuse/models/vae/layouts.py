"""Follows the strides that stock's tensors would have, while ours are channels-last.

Stock's layout decides the order of its sums, its convolutions' kernels, and what a hook sees. The
rules by which PyTorch passes layouts on differ between releases and devices, and meta tensors do
not follow them all. So each of stock's steps is tried once on miniatures, on the real device.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ditfuse.ops.channel import axes

MINIATURE_SIZE = 8

Step = Callable[..., Tensor]
"""A part of stock's code. It must be defined once, because it is a key of the caches."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape, x.stride())

    @property
    def is_dense(self) -> bool:
        return axes.is_dense(*self, axes.axes_of(self.strides))

    def resized(self, shape: Sequence[int]) -> "Layout":
        """A dense layout with the axes in the same order, those of size 1 included."""
        long = [(new, stride) for new, old, stride in zip(shape, *self) if old > 1 and stride]
        strides = (own and math.prod(n for n, other in long if other < own) for own in self.strides)
        return Layout(tuple(shape), tuple(strides))

    def empty(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty_strided(*self, dtype=dtype, device=device)


def _run(step: Step, make: Callable[[Layout], Tensor], operands: Sequence[Any]) -> Layout:
    return Layout.of(step(*(make(x) if isinstance(x, Layout) else x for x in operands)))


@functools.lru_cache(4096)
def viewed(step: Step, *operands: Any) -> Layout:
    """The layout after a step that only views or reshapes, for which meta tensors are exact."""
    return _run(step, lambda layout: layout.empty("meta"), operands)


@functools.lru_cache(4096)
def after(step: Step, device: torch.device, *operands: Any) -> Layout:
    """The layout of `step(*operands)`, where each `Layout` stands for a tensor."""

    def miniature(layout: Layout) -> Tensor:
        return layout.resized([min(size, MINIATURE_SIZE) for size in layout.shape]).empty(device)

    return _run(step, miniature, operands).resized(viewed(step, *operands).shape)
