"""`Map`: a feature map whose glue is put off, so that one kernel does all of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ditfuse.models.vae import layouts
from ditfuse.models.vae.convolution import ALIGNMENT, Convolution, Verdict
from ditfuse.models.vae.layouts import Layout, Step
from ditfuse.ops.channel import axes
from ditfuse.ops.channel.axes import Axes
from ditfuse.ops.channel.call import CHANNEL, ChannelCall, run
from ditfuse.patching import autocast
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.experiment import is_capturing
from ditfuse.runtime.overlap import is_plain
from ditfuse.runtime.step import current_step

# The template's stages in order. One that comes too late for a kernel starts the next kernel.
NORM, ACTIVATE, UPSAMPLE, PAD = range(1, 5)
_LARGE_WEIGHT = 2**19


@dataclass(eq=False, slots=True)
class _Sum:
    """`(data + bias) + (residual + residual_bias)`, where all but the first may be missing."""

    data: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    residual_bias: Tensor | None = None
    owned: bool = False
    """No other code has seen `data`, so it may be overwritten."""
    shared: bool = False
    """Several maps start from it, so its value is kept once it has been computed."""

    @property
    def pending(self) -> bool:
        return self.bias is not None or self.residual is not None

    def call(self, **stages: Any) -> ChannelCall:
        return ChannelCall(self.data, self.bias, self.residual, self.residual_bias, **stages)

    def become(self, value: Tensor) -> None:
        self.data, self.owned = value, True
        self.bias = self.residual = self.residual_bias = None


class Map:
    """A sum, the stages still to be applied to it, and the `layout` and `dtype` of stock's tensor.

    Its methods change it in place, so that no caller holds on to memory that is done with.
    """

    def __init__(self, x: Tensor, layout: Layout | None = None) -> None:
        self.reset(x, layout)

    def reset(self, x: Tensor, layout: Layout | None = None) -> None:
        self._start(_Sum(x))
        self.layout = layout or Layout.of(x)
        self.dtype, self.device = x.dtype, x.device
        self.suits_kernels = (
            x.dtype in KERNEL_DTYPES and x.dim() in (4, 5) and x.numel() > 0 and is_plain(x)
        )

    def _start(self, total: _Sum) -> None:
        self._sum, self._last_stage = total, 0
        self._stages: dict[str, Any] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def is_aligned(self, to: int) -> bool:
        """Only a tensor from outside can be misaligned, and then stock's is too."""
        return self._sum.data.data_ptr() % to == 0

    def takes(self, *parameters: Tensor | None) -> bool:
        """Whether a kernel can combine these with the map. Only autocast converts them."""
        dtypes = KERNEL_DTYPES if autocast.product_dtype(self._sum.data) else (self.dtype,)
        return all(
            p is None or (p.dtype in dtypes and p.device == self.device and is_plain(p))
            for p in parameters
        )

    def follow(self, step: Step, *operands: Any) -> None:
        """Takes the layout that stock has after `step(x, *operands)`. The values stay."""
        self.layout = layouts.after(step, self.device, self.layout, *operands)

    def cast(self, dtype: torch.dtype) -> None:
        """`x.to(dtype)`. The template does that after its activation."""
        if dtype != self.dtype:
            self.follow(Tensor.double)
            self.dtype = self._stages["dtype"] = dtype
            self._last_stage = max(self._last_stage, ACTIVATE)
            if (history := self._stages.get("history")) is not None:
                self._stages["history"] = history.to(dtype)

    def autocast(self, function: str) -> None:
        """What autocast does to the input of that function."""
        if autocast.widens(function, self.device):
            self.cast(torch.float32)

    def stage(self, place: int, **fields: Any) -> None:
        """Adds a stage, given as fields of a `ChannelCall`."""
        if place <= self._last_stage:
            self.settle()
        self._stages.update(fields)
        self._last_stage, self.dtype = place, fields.get("dtype", self.dtype)

    def pad(self, padding: Axes, mode: str, history: Tensor | None = None) -> None:
        """As `F.pad`. The frames and the other axes may be padded in separate calls."""
        space, time = padding[:4], padding[4:]
        present = self._stages.get("padding", ())
        if (any(space) and any(present[:4])) or (any(time) and any(present[4:])):
            self.settle()
            present = ()
        if any(space):
            self._stages.update(padding=(*space, *present[4:]), space_mode=mode)
        if any(time):
            space = (self._stages.get("padding") or (0,) * 4)[:4]
            self._stages.update(padding=(*space, *time), time_mode=mode, history=history)
        if any(padding):
            self._last_stage = PAD
        elif not (self._stages or self._sum.pending or self.is_aligned(ALIGNMENT)):
            self._start(_Sum(self._sum.data.clone(), owned=True))  # Stock's copy is aligned.

    def branch(self) -> "Map":
        """A second map of the same values."""
        if self._stages:
            self.settle()
        self._sum.shared = True
        other = Map(self._sum.data, self.layout)
        other._start(self._sum)
        return other

    def is_like(self, other: "Map") -> bool:
        alike = (self.shape, self.dtype, self.device) == (other.shape, other.dtype, other.device)
        return alike and self.suits_kernels and other.suits_kernels

    def multiply(self, other: "Map") -> None:
        """`self * other`."""
        if not self.is_like(other):
            self.reset(self.tensor() * other.tensor())
            return
        self._start(_Sum(self.settle() * other.settle(), owned=True))
        self.layout = layouts.after(torch.mul, self.device, self.layout, other.layout)

    def add(self, other: "Map", *, commuted: bool = False) -> None:
        """`self + other`, or `other + self`, whose layout may differ. It uses `other` up."""
        first, second = (other, self) if commuted else (self, other)
        if not self.is_like(other):
            self.reset(first.tensor() + second.tensor())
            return
        for part in (self, other):
            if part._stages or part._sum.residual is not None:
                part.settle()
        own, added = self._sum, other._sum
        self._start(_Sum(own.data, own.bias, added.data, added.bias, own.owned and not own.shared))
        self.layout = layouts.after(torch.add, self.device, first.layout, second.layout)

    def view(self, step: Step, *operands: Any) -> None:
        """Rearranges it by a step that leaves the channels on their axis."""
        if self._stages:
            self.settle()
        old = self._sum
        residual = None if old.residual is None else step(old.residual, *operands)
        owned = old.owned and not old.shared
        self._start(_Sum(step(old.data, *operands), old.bias, residual, old.residual_bias, owned))
        self.layout = layouts.viewed(step, self.layout, *operands)

    def convolve(self, convolution: Convolution) -> None:
        if dtype := autocast.product_dtype(self._sum.data):
            self.cast(dtype)
            convolution = convolution.under_autocast()
        verdict = self._verdict(convolution)
        if isinstance(verdict, Tensor):
            self.reset(verdict)
        elif verdict and (verdict.same or not current_step().exact):
            weight = _channels_last(convolution.with_spare_outputs(verdict.spare).weight)
            y = convolution._replace(weight=weight).without_bias(self.settle(), verdict.spare)
            self._start(_Sum(y, convolution.bias, owned=True))
            self.layout = verdict.result
        else:
            self.reset(convolution(self.tensor()))

    def _verdict(self, convolution: Convolution) -> Verdict | Tensor | None:
        """As `Convolution.first`. PyTorch converts for that, so that it takes no new kernel."""
        if not self.is_aligned(ALIGNMENT):
            return None
        if known := convolution.verdict(self.layout):
            return known
        dense = self.layout.is_dense and Layout.of(convolution.weight).is_dense
        if not dense or is_capturing(self.device):
            return None
        self._start(_Sum(_laid_out(self.settle(), self.layout.strides)))
        verdict = convolution.first(self._sum.data)
        if isinstance(verdict, Verdict) and verdict.same:
            self._start(_Sum(axes.arranged(self._sum.data, axes.channels_last(len(self.shape)))))
        return verdict

    def settle(self, order: Axes = ()) -> Tensor:
        """Computes its values now, channels-last or with the axes in that `order`."""
        total = self._sum
        order = order or axes.channels_last(total.data.dim())
        if self._stages:
            self._start(_Sum(self._with_stages(order)[0], owned=True))
        elif total.pending:
            total.become(CHANNEL(total.call(out_axes=order), (None,))[0])
        elif not axes.is_dense(total.data.shape, total.data.stride(), order):
            self._start(_Sum(CHANNEL(total.call(out_axes=order), (None,))[0], owned=True))
        x = self._sum.data
        return _with_strides(x, axes.dense_strides(x.shape, order))

    def settle_with_tail(self, frames: int) -> Tensor:
        """`settle`, and a channels-last copy of so many last frames without their border."""
        tail, result = self._with_stages(axes.channels_last(5), frames)
        self._start(_Sum(result, owned=True))
        return tail

    def _with_stages(self, order: Axes, tail: int = 0) -> list[Tensor]:
        total, outs = self._sum, (None,) * (2 if tail else 1)
        keeps_sum = total.pending and total.shared
        call = total.call(keeps_sum=keeps_sum, out_axes=order, tail=tail, **self._stages)
        if not keeps_sum:
            return run(call, outs)
        in_place = total.owned and call.works_in_place
        value, *results = run(call, (total.data if in_place else None, *outs))
        total.become(value)
        return results

    def copied(self) -> Tensor:
        """What `clone` gives stock."""
        if self._stages:
            self.settle()
        if not self.suits_kernels:
            return self.tensor().clone()
        strides = layouts.after(torch.clone, self.device, self.layout).strides
        call = self._sum.call(out_axes=axes.axes_of(strides))
        return _with_strides(CHANNEL(call, (None,))[0], strides)

    def tensor(self) -> Tensor:
        """Stock's tensor, strides and all."""
        total, strides = self._sum, self.layout.strides
        if self._stages or total.pending or total.data.stride() != strides:
            x = _with_strides(self.settle(axes.axes_of(strides)), strides)
            total = self._sum
            total.data = x
        total.owned = False
        return total.data


def _channels_last(weight: Tensor) -> Tensor:
    """PyTorch would make this copy for each call too, but takes twice as long."""
    if weight.numel() < _LARGE_WEIGHT or weight.stride(1) == 1 or not weight.is_contiguous():
        return weight
    (rows,) = CHANNEL(ChannelCall(weight.detach().flatten(2), out_axes=(0, 2, 1)), (None,))
    return rows.as_strided(
        weight.shape, axes.dense_strides(weight.shape, axes.channels_last(weight.dim()))
    )


def _laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return _with_strides(axes.arranged(x, axes.axes_of(strides)), strides)


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """They may differ from x's on axes of size 1 only."""
    return x if x.stride() == strides else x.as_strided(x.shape, strides)
