"""The operands of the channel template: what is valid, and the reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.ops import checks, orders
from ditfuse.ops.activation import ACTIVATIONS
from ditfuse.ops.channel import axes
from ditfuse.ops.channel.axes import Axes
from ditfuse.ops.channel.position_norms import mean_square
from ditfuse.runtime.call import Result

PAD_MODES = ("constant", "replicate", "reflect")
_WIDE_WEIGHT = ("weight", "unit", torch.float32)


class ChannelFields(NamedTuple):
    """The fields are in the order of the stages.

    All tensors have x's dtype, except that a "unit" norm's weight may be fp32.
    """

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    residual_bias: Tensor | None = None
    weight: Tensor | None = None
    shift: Tensor | None = None
    history: Tensor | None = None  # Frames that take the place of the last padding before x's.
    keeps_sum: bool = False  # The sum is a first result.
    # "group" is `F.group_norm`, "unit" is `F.normalize` times `factor`, and "rms" has no weight.
    # "rsqrt" is diffusers' `RMSNorm`, whose statistics are in fp32.
    norm: str = ""
    norm_axes: Axes = ()  # The layout whose order the norm follows, if it is not that of x.
    groups: int = 1
    per_frame: bool = False
    eps: float = 0.0
    factor: float = 1.0
    activation: str = ""  # "byte" turns values from 0 to 1 into uint8.
    doubles_space: bool = False
    doubles_time: bool = False  # The first frame stays single.
    padding: Axes = ()  # As for `F.pad`.
    space_mode: str = "constant"
    time_mode: str = "constant"
    out_axes: Axes = ()  # The result's layout, if it is not that which `F.group_norm` would give.
    dtype: torch.dtype | None = None  # The result's and the history's, if it is not that of x.
    statistic: Tensor | None = None  # What `reduced` has given for the sum.
    tail: int = 0  # So many of the last frames, without their border, are a result before the last.

    def labels(self) -> Sequence[str]:
        own = "bias" if self.bias is None else "shift"
        return "x", "x's bias", "residual", "residual's bias", "weight", own, "history", "statistic"

    @property
    def pads(self) -> Axes:
        """Before and after the columns, the rows and the frames."""
        return (*self.padding, 0, 0, 0, 0, 0, 0)[:6]

    @property
    def read_axes(self) -> Axes:
        """The layout in which PyTorch's norm reads the sum."""
        rank = self.x.dim()
        if self.norm_axes:
            return self.norm_axes
        if self.norm != "group":
            return axes.axes_of(self.x.stride())
        if self.per_frame:
            return (0, 2, 1, 3, 4)
        stays = axes.looks_channels_last(self.x) and orders.group_order(self.x.device).channels_last
        return axes.channels_last(rank) if stays else axes.planar(rank)

    @property
    def works_in_place(self) -> bool:
        """Whether each element of x is read by one program only."""
        repeats = any(self.pads[:4]) and self.space_mode != "constant"
        repeats |= any(self.pads[4:]) and self.time_mode != "constant"
        return not (repeats or self.doubles_space or self.doubles_time)

    def out_shape(self) -> list[int]:
        shape = list(self.x.shape)
        if self.doubles_space:
            shape[-2:] = 2 * shape[-2], 2 * shape[-1]
        if self.doubles_time:
            shape[2] = 2 * shape[2] - 1
        for place, amount in enumerate(self.padding):
            shape[-1 - place // 2] += amount
        return shape

    def check(self) -> list[Result]:
        x = self.x
        checks.check_axes("x", x, 2)
        checks.check_float("x", x)
        checks.check_choice("norm", self.norm, ("", "group", "unit", "rms", "rsqrt"))
        checks.check_choice("activation", self.activation, ("", "silu", "byte"))
        checks.check_choice("space_mode", self.space_mode, PAD_MODES)
        checks.check_choice("time_mode", self.time_mode, PAD_MODES)
        if self.groups < 1 or x.shape[1] % self.groups:
            raise ValueError(
                f"num_groups is {self.groups}; expected a divisor of x's {x.shape[1]} channels"
            )
        if not self.eps >= 0:
            raise ValueError(f"eps is {self.eps!r}; expected a number that is 0 or more")
        for label, field in zip(self.labels(), (*self._fields[:7], "statistic")):
            if (tensor := getattr(self, field)) is not None:
                self._check_operand(label, field, tensor)

        shape, dtype = (
            self.out_shape(),
            torch.uint8 if self.activation == "byte" else self.dtype or x.dtype,
        )
        if self.tail and (self.doubles_space or x.dim() != 5 or not 0 < self.tail <= shape[2]):
            raise ValueError(f"tail is {self.tail}; expected some frames of an undoubled video")
        plain = not (self.keeps_sum or self.padding or self.tail) and self.works_in_place
        strides = axes.dense_strides(shape, self.out_axes or self.read_axes)
        results = [Result(shape, dtype, ("x",) if plain else (), strides)]
        if self.tail:
            shape = [*x.shape[:2], self.tail, *x.shape[3:]]
            strides = axes.dense_strides(shape, self.out_axes or self.read_axes)
            results.insert(0, Result(shape, dtype, (), strides))
        if self.keeps_sum:
            strides = axes.dense_strides(x.shape, axes.axes_of(x.stride()))
            results.insert(0, Result(x.shape, x.dtype, ("x",) * self.works_in_place, strides))
        return results

    def _check_operand(self, label: str, field: str, tensor: Tensor) -> None:
        x, due, dtype = self.x, [self.x.shape[1]], self.x.dtype
        if field in ("x", "residual"):
            due = list(x.shape)
        elif field == "history":
            due = [*x.shape[:2], min(tensor.shape[2], self.pads[4]), *x.shape[3:]]
            dtype = self.dtype or dtype
        elif field == "statistic":
            due, dtype = [x.shape[0], 1, *x.shape[2:]], self.reduced_dtype
        if list(tensor.shape) != due:
            raise ValueError(f"{label} has shape {list(tensor.shape)}; expected {due}")
        if tensor.dtype != dtype and (field, self.norm, tensor.dtype) != _WIDE_WEIGHT:
            raise TypeError(f"{label} has dtype {tensor.dtype}; expected {dtype}, like x")

    def reference(self) -> list[Tensor]:
        total = _biased(self.x, self.bias)
        if self.residual is not None:
            total = total + _biased(self.residual, self.residual_bias)
        y = self.normalise(total) if self.norm else total
        if self.activation == "byte":
            y = ((y.float() * 255) + 2.0**23).view(torch.int32).to(torch.uint8)
        elif self.activation:
            y = ACTIVATIONS[self.activation](y)
        y = y.to(self.dtype or y.dtype)
        if self.doubles_space:
            y = y.repeat_interleave(2, -1).repeat_interleave(2, -2)
        if self.doubles_time:
            y = y.repeat_interleave(2, 2)[:, :, 1:]
        y = self._padded(y)
        results = [self.tail_of(y).clone(), y] if self.tail else [y]
        return [total.clone() if y is total else total, *results] if self.keeps_sum else results

    def tail_of(self, padded: Tensor) -> Tensor:
        (left, _, top, *_), (*_, height, width) = self.pads, self.x.shape
        return padded[:, :, -self.tail :, top : top + height, left : left + width]

    @property
    def reduced_dtype(self) -> torch.dtype:
        """That in which PyTorch reduces a position's channels."""
        least = self.x.dtype if self.norm == "rms" else torch.float32
        return torch.promote_types(self.x.dtype, least)

    def reduced(self, x: Tensor) -> Tensor:
        """For each position, the length of its channels or the mean of their squares."""
        if self.norm == "unit":
            return torch.linalg.vector_norm(checks.at_least_float32(x), dim=1, keepdim=True)
        return torch.mean(x**2, dim=1, keepdim=True) if self.norm == "rms" else mean_square(x)

    def _by_position(self, x: Tensor) -> Tensor:
        statistic = self.reduced(x) if self.statistic is None else self.statistic
        if self.norm == "rms":
            return x / torch.sqrt(statistic + self.eps)
        if self.norm == "rsqrt":
            y = (x * torch.rsqrt(statistic + self.eps)).to(x.dtype)
            y = y if self.weight is None else y * _along_channels(self.weight, x)
            return _biased(y, self.shift)
        y = (x / statistic.clamp_min(self.eps)).to(x.dtype)
        return y * self.factor * _along_channels(self.weight, x) + _along_channels(self.shift, x)

    def normalise(self, x: Tensor) -> Tensor:
        if self.norm_axes or self.norm != "group" or self.per_frame:
            x = axes.arranged(x, self.read_axes)
        if self.norm != "group":
            return self._by_position(x)
        if not self.per_frame:
            return F.group_norm(x, self.groups, self.weight, self.shift, self.eps)
        frames = x.transpose(1, 2).flatten(0, 1).flatten(2)
        y = F.group_norm(frames, self.groups, self.weight, self.shift, self.eps)
        return y.view(x.transpose(1, 2).shape).transpose(1, 2)

    def _padded(self, y: Tensor) -> Tensor:
        before, after = self.pads[4:]
        if self.history is not None:
            y, before = torch.cat([self.history, y], 2), before - self.history.shape[2]
        if any(self.pads[:4]):
            y = F.pad(y, (*self.pads[:4], 0, 0)[: 2 * y.dim() - 4], self.space_mode)
        return F.pad(y, (0, 0, 0, 0, before, after), self.time_mode) if before or after else y


def _along_channels(parameter: Tensor | None, x: Tensor) -> Tensor | float:
    return 0.0 if parameter is None else parameter.view(-1, *[1] * (x.dim() - 2))


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + _along_channels(bias, x)
