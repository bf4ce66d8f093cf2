"""Dynamic quantisation to fp8, with torchao's roundings."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.runtime.call import Plan, Result, Shape
from ditfuse.runtime.launch import (
    TILE_ELEMENTS,
    VECTOR_BYTES,
    Integer,
    Launch,
    Launches,
    Operand,
    Pointer,
    Rows,
    Tile,
    broadcast_strides,
    ceil_div,
    operand,
)
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.trial import congruent

FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(FP8).max
WIDEST_MADE = 2**15
"""A row that SwiGLU makes must fit the registers."""
_MOST_PEAKS = 1024
_FLOATS: Operand = (Pointer(torch.float32, True), ())


class QuantiseCall(NamedTuple):
    """Its results are `[rows, width]` in fp8, and their scales: `[rows, 1]` or `[1, 1]`."""

    x: Tensor
    per_row: bool
    least: float  # Bounds for the peak that sets a scale.
    most: float
    up: Tensor | None = None  # Then what is quantised is `silu(x) * up`,
    before: Tensor | None = None  # after these columns.

    def labels(self) -> Sequence[str]:
        return "x", "up", "before"

    @property
    def widths(self) -> tuple[int, int]:
        return 0 if self.before is None else self.before.shape[-1], self.x.shape[-1]

    def values(self) -> Tensor:
        x = self.x if self.up is None else F.silu(self.x) * self.up
        return x if self.before is None else torch.cat([self.before, x], -1)

    def check(self) -> list[Result]:
        x = self.x
        checks.check_axes("x", x, 1)
        checks.check_float("x", x)
        if x.numel() == 0:
            raise ValueError(f"x has shape {list(x.shape)}; expected some elements")
        for name, own, width in zip(("before", "up"), (self.before, self.up), self.widths):
            due = (*x.shape[:-1], width), x.dtype
            if own is not None and ((own.shape, own.dtype) != due or self.up is None):
                raise ValueError(
                    f"{name} is {own.dtype} {list(own.shape)}; expected it like x and up"
                )
        rows = x.numel() // x.shape[-1]
        return [
            Result((rows, sum(self.widths)), FP8),
            Result((rows if self.per_row else 1, 1), torch.float32),
        ]

    def reference(self) -> list[Tensor]:
        x = self.values().reshape(-1, sum(self.widths))
        peak = x.abs().amax(1 if self.per_row else (0, 1), keepdim=True)
        peak = peak.float().clamp(self.least, self.most).to(x.dtype)
        scale = (peak.float() * (1 / _FP8_MAX)).to(x.dtype).float()  # So CUDA divides by a number.
        return [(x.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(FP8), scale]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.quantise import peaks_kernel, quantise_kernel

        x, (out, scales) = self.x, outs
        if reason := checks.dtype_reason(self):
            return reason
        tensors = x, self.up, self.before
        strides = [None if own is None else broadcast_strides(own, x.dim()) for own in tensors]
        is_strided = any(own is not None and own.stride(-1) != 1 for own in tensors)
        if is_strided or not (out.is_contiguous() and scales.is_contiguous()):
            return "its rows are strided"
        if self.up is not None and not (self.per_row and sum(self.widths) <= WIDEST_MADE):
            return "its rows are too wide, or share one scale"
        rows = Rows(x.shape, [own for own in strides if own])
        # With more threads, fewer long rows are on their way, and those stay in the cache.
        columns, warps = (2048, 8) if rows.width > 4096 else (1024, 4)
        tile = Tile(max(TILE_ELEMENTS // columns, 1), columns, VECTOR_BYTES, warps)
        blocks = ceil_div(rows.count, tile.rows)
        source, *others = (
            operand(own, rows.strides(steps)) if own is not None and steps else None
            for own, steps in zip(tensors, strides)
        )
        extent, peaks = rows.extent(tile)[:3], min(blocks, _MOST_PEAKS)
        target = (Pointer(FP8, out.data_ptr() % VECTOR_BYTES == 0), ())
        operands = [
            source,
            *others,
            None if self.per_row else _FLOATS,
            target,
            (Pointer(torch.float32, False), ()),
        ]
        widths, bounds = None if self.up is None else self.widths, (self.least, self.most)
        arguments = (extent, Integer(peaks, 32), bounds, widths, _MOST_PEAKS, *tile[:2])
        launch = Launch(quantise_kernel, blocks, warps, operands, arguments)
        if self.per_row:
            return Plan(launch, elementwise=True, resizings=_resizings)
        search = Launch(
            peaks_kernel, peaks, warps, [source, _FLOATS], (extent, Integer(blocks, 32), *tile[:2])
        )
        both = Launches([(search, (0, -1)), (launch, (0, -1, 1, 2))], [peaks])
        return Plan(both, elementwise=True, resizings=_resizings)


def _resizings(call: QuantiseCall, elements: int) -> Iterator[list[Shape | None]]:
    *outer, rows, width = (1, *call.x.shape)
    outer = [min(size, 2) for size in outer]
    rows = congruent(rows, elements / (width * math.prod(outer)))
    others = (own if own is None else (*outer, rows, own.shape[-1])[1:] for own in call[4:])
    yield [(*outer, rows, width)[1:], *others]


QUANTISE = Operator("quantise", QuantiseCall, results=2)
