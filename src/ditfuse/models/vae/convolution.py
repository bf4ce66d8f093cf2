"""Finds out, for each shape, whether a convolution keeps stock's bits when it is fed channels-last.

The library picks its algorithm by layout, so only an experiment can tell. The same experiment shows
whether stock adds the bias as a step of its own, which the next kernel can then take over. Where
the bits differ, spare outputs that fill a tile often make the library take stock's order again.

If an algorithm's workspace does not fit, PyTorch takes the next, and keeps that for this thread. So
stock's own convolution runs first, and the experiment only if there is room for all that it took.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.models.vae.layouts import Layout
from ditfuse.ops.channel import axes
from ditfuse.patching.autocast import cast_weight
from ditfuse.runtime import memory, settings
from ditfuse.runtime.evidence import Noise, rounds_of_factors, same_bits
from ditfuse.runtime.experiment import NO_MEMORY, Postponed, experiment
from ditfuse.runtime.memo import reused

ALIGNMENT = 32
"""cuDNN picks its algorithm by alignment too, up to so many bytes."""
TILE = 128
"""The outputs that cuDNN's usual kernels compute at a time, whether or not there are so many."""
_ROWS = 8  # The made-up maps repeat after so many.
_NOISE_BYTES = 48  # What it takes to make up one value.


class Verdict(NamedTuple):
    result: Layout
    """That of stock's result."""
    same: bool
    spare: int = 0
    """The outputs that the convolution must be given beyond its own."""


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

    def under_autocast(self) -> "Convolution":
        bias = None if self.bias is None else cast_weight(self.bias)
        return self._replace(weight=cast_weight(self.weight), bias=bias)

    def with_spare_outputs(self, count: int) -> "Convolution":
        padding = (0, 0) * (self.weight.dim() - 1) + (0, count)
        return self._replace(weight=F.pad(self.weight, padding)) if count else self

    def without_bias(self, x: Tensor, spare: int) -> Tensor:
        """Its result lacks the last `spare` outputs."""
        y = self._replace(bias=None)(x)
        return y[:, :-spare] if spare else y

    def _question(self, layout: Layout) -> tuple[Any, ...]:
        """After a shortage of memory, PyTorch may have changed to another algorithm."""
        weight, bias, *options = self
        shortages = reused(memory.shortages, (), weight.device)
        shapes = layout, Layout.of(weight), weight.dtype, bias is not None, tuple(options)
        return weight.device, *shapes, shortages

    def verdict(self, layout: Layout) -> Verdict | None:
        """What is known about an input that stock lays out so."""
        return keeps_its_bits.known(*self._question(layout))

    def first(self, x: Tensor) -> Verdict | Tensor:
        """The verdict for stock's input x. If there can be none now, it gives stock's result."""
        before = memory.ever_allocated(x.device)
        y = self(x)
        taken = max(memory.ever_allocated(x.device) - before, x.nbytes + y.nbytes)
        made_up = self.weight.numel() + x.numel() * min(_ROWS / x.shape[-2], 1)
        if not memory.has_room(x.device, 2 * (x.nbytes + taken) + _NOISE_BYTES * made_up):
            return y
        result = Layout.of(y)
        del y
        try:
            return keeps_its_bits(*self._question(Layout.of(x)), result=result)
        except Postponed:
            return self(x)


def _conditions() -> Hashable:
    return settings.convolutions(), settings.this_thread()


@experiment(_conditions)
def keeps_its_bits(
    device: torch.device,
    layout: Layout,
    weight_layout: Layout,
    dtype: torch.dtype,
    biased: bool,
    options: tuple[Any, ...],
    shortages: int,
    *,
    result: Layout,
) -> Verdict:
    if memory.shortages(device) != shortages:
        raise Postponed(NO_MEMORY)
    *outer, height, width = layout.shape
    shape, outputs = (*outer, min(height, _ROWS), width), weight_layout.shape[0]
    rounds = rounds_of_factors(math.prod(result.shape) * shape[-2] // height, weight_layout.shape)
    if not rounds or layout.shape[1] == 1:  # One channel has no other to cancel it.
        return Verdict(result, False)
    last = Layout(layout.shape, axes.dense_strides(layout.shape, axes.channels_last(len(shape))))

    def agrees(noise: Noise, turn: int, spare: int) -> bool:
        rows, weight, bias = noise.factors(shape, weight_layout.shape, dtype, turn)
        weight = weight_layout.empty(device, dtype).copy_(weight)
        convolution = Convolution(weight, bias if biased else None, *options)
        due = convolution(_repeated(rows, layout))
        y = convolution.with_spare_outputs(spare).without_bias(_repeated(rows, last), spare)
        if biased:
            y += bias.view(-1, *[1] * (y.dim() - 2))
        return same_bits(y, due)

    filling = -outputs % TILE
    for spare in (0, filling) if 0 < filling < outputs else (0,):
        noise = Noise(device)
        if all(agrees(noise, turn, spare) for turn in range(rounds)):
            return Verdict(result, True, spare)
    return Verdict(result, False)


def _repeated(rows: Tensor, layout: Layout) -> Tensor:
    x = layout.empty(rows.device, rows.dtype)
    count, rest = divmod(x.shape[-2], rows.shape[-2])
    whole, last = x.split_with_sizes((x.shape[-2] - rest, rest), -2)
    whole.unflatten(-2, (count, -1)).copy_(rows.unsqueeze(-3))
    last.copy_(rows[..., :rest, :])
    return x
