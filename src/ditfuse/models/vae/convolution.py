"""Finds out, for each shape, whether a convolution keeps stock's bits when it is fed channels-last.

The library picks its algorithm by layout, so only an experiment can tell. The same experiment shows
whether stock adds the bias as a step of its own, which the next kernel can then take over.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cudnn

from ditfuse.models.vae.layouts import Layout
from ditfuse.ops.channel import axes
from ditfuse.runtime.selfcheck import is_capturing


class Convolution(NamedTuple):
    """What a convolution takes besides its input."""

    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        function: Any = F.conv2d if self.weight.dim() == 4 else F.conv3d
        return function(x, *self)

    def without_bias(self, x: Tensor) -> Tensor:
        return self._replace(bias=None)(x)


class _NotNow(Exception):
    """The experiment cannot run at present, which says nothing of the next call."""


def stock_result(convolution: Convolution, layout: Layout, exact: bool) -> Layout | None:
    """The layout of stock's result, if channels-last input and a later bias give its bits."""
    weight, bias, *options = convolution
    settings = (
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
    )
    shapes = layout, Layout.of(weight), bias is not None
    try:
        result, same = _experiment(*shapes, weight.dtype, weight.device, settings, *options)
    except (_NotNow, torch.OutOfMemoryError):
        return None
    return result if same or not exact else None


@functools.lru_cache(4096)
def _experiment(
    layout: Layout,
    weight_layout: Layout,
    biased: bool,
    dtype: torch.dtype,
    device: torch.device,
    settings: object,
    *options: Any,
) -> tuple[Layout, bool]:
    """`settings` is only there to key the cache."""
    if is_capturing(device):
        raise _NotNow
    generator = torch.Generator(device).manual_seed(0)
    x, weight, bias = (
        own.resized(own.shape).empty(device, dtype).normal_(generator=generator)
        for own in (layout, weight_layout, Layout(weight_layout.shape[:1], (1,)))
    )
    _cancel(x, weight, bias)
    convolution = Convolution(weight, bias if biased else None, *options)
    due = convolution(x)
    x = axes.arranged(x, axes.channels_last(x.dim()))
    y = convolution.without_bias(x)
    del x
    if biased:
        y += bias.view(-1, *[1] * (y.dim() - 2))
    return Layout.of(due), torch.equal(y, due)


def _cancel(x: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Makes half of the outputs sums that cancel. What is left of those is their rounding error,
    which shows another order of addition even in 16 bits.
    """
    pairs, outputs = x.shape[1] // 2, (len(weight) + 1) // 2
    if pairs:
        x[:, pairs : 2 * pairs] = x[:, :pairs]
        weight[:outputs, pairs : 2 * pairs] = -weight[:outputs, :pairs]
        weight[:outputs, 2 * pairs :] = bias[:outputs] = 0
