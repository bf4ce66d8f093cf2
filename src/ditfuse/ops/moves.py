"""Calls of the layout template: a copy, a slice scattered into a copy, and a lower triangle."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops.checks import check_axes
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.launch import (
    Integer,
    Launch,
    Rows,
    Tile,
    broadcast_strides,
    column_stride,
    operand,
    streaming_tile,
    vectored,
)

_CARRIERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_NARROW = 64  # A shorter last axis is merged with the one before it, where strides allow.


class CopyCall(NamedTuple):
    src: Tensor
    to: str = ""  # "heads" or "tokens", for the axis that goes first.
    heads: int = 0

    def labels(self) -> Sequence[str]:
        return ("x" if self.to else "src",)

    def _view(self) -> Tensor:
        """The source in the order of the output."""
        x = self.src
        if self.to == "heads":
            check_axes("x", x, 2)
            if self.heads < 1 or x.shape[-1] % self.heads:
                raise ValueError(
                    f"heads is {self.heads}; expected a divisor of x's width {x.shape[-1]}"
                )
            x = x.view(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        if self.to:
            check_axes("x", x, 3)
            x = x.transpose(-3, -2)
        return x

    def check(self) -> list[Result]:
        shape = self._view().shape
        merged = (*shape[:-2], shape[-2] * shape[-1]) if self.to == "tokens" else shape
        return [Result(merged, self.src.dtype, ("src",))]

    def reference(self) -> list[Tensor]:
        if not self.to:
            return [self.src]
        y = self._view().clone(memory_format=torch.contiguous_format)
        return [y.flatten(-2) if self.to == "tokens" else y]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        source = self._view()
        return _Move(source, None, outs[0].view(source.shape)).plan()


class ScatterCall(NamedTuple):
    input: Tensor
    src: Tensor
    dim: int
    start: int | None
    end: int | None
    step: int

    def labels(self) -> Sequence[str]:
        return ("input", "src")

    def check(self) -> list[Result]:
        """Raises the exception types that `torch.slice_scatter` raises."""
        rank = self.input.dim()
        if not -rank <= self.dim < rank:
            raise IndexError(f"dim is {self.dim}; expected an axis of input, which has {rank}")
        if self.step <= 0:
            raise RuntimeError(f"step is {self.step}; expected a positive step")
        due = self._slice().shape
        if self.src.shape != due:
            raise RuntimeError(
                f"src has shape {list(self.src.shape)}; expected the slice's {list(due)}"
            )
        return [Result(self.input.shape, self.input.dtype, ("input",))]

    def _slice(self) -> Tensor:
        step = min(self.step, 2**31 * 2**10)  # A larger one takes one element too, but overflows.
        return torch.ops.aten.slice(self.input, self.dim, self.start, self.end, step)

    def reference(self) -> list[Tensor]:
        return [torch.slice_scatter(*self)]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        axis = self.dim % self.input.dim()
        taken = range(self.input.shape[axis])[self.start : self.end : self.step]
        move = _Move(self.input, self.src, outs[0], position=axis)
        step = taken.step if len(taken) > 1 else 1
        length = (len(taken) - 1) * step + 1 if taken else 0
        bounds = (
            vectored(taken.start, move.tile.vector if move.along_columns else 1),
            vectored(length, move.tile.vector if move.along_columns else 1),
            None if step == 1 else Integer(step),
            column_stride(move.src_step)
            if move.along_columns
            else vectored(move.src_step, move.tile.vector),
        )
        return move.plan(bounds)


class TriangleCall(NamedTuple):
    input: Tensor
    diagonal: int

    def labels(self) -> Sequence[str]:
        return ("input",)

    def check(self) -> list[Result]:
        if self.input.dim() < 2:  # The exception type is torch's.
            raise RuntimeError(f"input has shape {list(self.input.shape)}; expected 2 or more axes")
        return [Result(self.input.shape, self.input.dtype, ("input",))]

    def reference(self) -> list[Tensor]:
        return [torch.tril(*self)]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        height, width = self.input.shape[-2:]
        move = _Move(self.input, None, outs[0], position=self.input.dim() - 2, fixed_columns=True)
        return move.plan((Integer(min(max(self.diagonal, -height), width)),))


class _Move:
    """The geometry of a launch. `position` is the axis along which elements are selected."""

    def __init__(
        self,
        x: Tensor,
        src: Tensor | None,
        out: Tensor,
        position: int | None = None,
        fixed_columns: bool = False,
    ) -> None:
        self._tensors = (x, src, out)
        self._carrier = _CARRIERS[x.element_size()]
        self._selects = position is not None
        parts = x.element_size() // self._carrier.itemsize
        rank = max(x.dim(), 1)
        of_x, of_src, of_out = (
            [stride * parts for stride in broadcast_strides(x if t is None else t, rank)]
            for t in self._tensors
        )
        src_step = 0 if position is None else of_src[position]

        # Each axis as (size, its strides in x, src, out and the position).
        axes = list(
            zip(x.shape or (1,), of_x, of_src, of_out, (int(a == position) for a in range(rank)))
        )
        if not fixed_columns:
            axes.sort(key=lambda axis: (axis[0] > 1, -axis[3]))
            while len(axes) > 1 and axes[-1][0] < _NARROW and _continues(axes[-2], axes[-1]):
                inner, outer = axes.pop(), axes.pop()
                axes.append((outer[0] * inner[0], *inner[1:]))
        if parts > 1:  # A complex128 moves as two halves.
            axes.insert(-1, (parts, 1, 1, 1, 0))

        shape, *self._strides = zip(*axes)
        self._rows = Rows(shape, self._strides)
        self.along_columns = bool(axes[-1][4])
        self.tile = streaming_tile(self._rows.width, self._carrier.itemsize)
        if axes[-1][1] > 1 and self.tile.columns > _NARROW:  # Square tiles suit a transposition.
            self.tile = Tile(_NARROW // 2, _NARROW, self.tile.vector, self.tile.warps)
        self.src_step = axes[-1][2] if self.along_columns else src_step

    def plan(self, bounds: tuple[object, ...] | None = None) -> Plan:
        from ditfuse.kernels.layout import layout_kernel

        rows, tile = self._rows, self.tile
        *strides, position = map(rows.strides, self._strides)
        operands = [
            None if t is None else operand(t, s, self._carrier)
            for t, s in zip(self._tensors, strides)
        ]
        leading = [0 if self.along_columns else Integer(stride) for stride in position[:-1]]
        arguments = (
            rows.extent(tile),
            (*leading, position[-1]) if self._selects else None,
            bounds,
            *tile[:3],
        )
        return Plan(Launch(layout_kernel, rows.programs(tile), tile.warps, operands, arguments))


def _continues(outer: Sequence[int], inner: Sequence[int]) -> bool:
    return all(a == b * inner[0] for a, b in zip(outer[1:], inner[1:]))
