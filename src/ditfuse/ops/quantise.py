"""Dynamic quantisation to fp8, with torchao's roundings."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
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
_MOST_PEAKS = 1024
_FLOATS: Operand = (Pointer(torch.float32, True), ())


class QuantiseCall(NamedTuple):
    """Its results are `[rows, width]` in fp8, and their scales: `[rows, 1]` or `[1, 1]`."""

    x: Tensor
    per_row: bool
    least: float  # Bounds for the peak that sets a scale.
    most: float

    def labels(self) -> Sequence[str]:
        return ("x",)

    def check(self) -> list[Result]:
        x = self.x
        checks.check_axes("x", x, 1)
        checks.check_float("x", x)
        if x.numel() == 0:
            raise ValueError(f"x has shape {list(x.shape)}; expected some elements")
        rows = x.numel() // x.shape[-1]
        return [
            Result((rows, x.shape[-1]), FP8),
            Result((rows if self.per_row else 1, 1), torch.float32),
        ]

    def reference(self) -> list[Tensor]:
        x = self.x.reshape(-1, self.x.shape[-1])
        peak = x.abs().amax(1 if self.per_row else (0, 1), keepdim=True)
        peak = peak.float().clamp(self.least, self.most).to(x.dtype)
        scale = (peak.float() * (1 / _FP8_MAX)).to(x.dtype).float()  # So CUDA divides by a number.
        return [(x.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(FP8), scale]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.quantise import peaks_kernel, quantise_kernel

        x, (out, scales) = self.x, outs
        if reason := checks.dtype_reason(self):
            return reason
        if x.stride(-1) != 1 or not (out.is_contiguous() and scales.is_contiguous()):
            return "its rows are strided"
        strides = broadcast_strides(x, x.dim())
        rows = Rows(x.shape, [strides])
        # With more threads, fewer long rows are on their way, and those stay in the cache.
        columns, warps = (2048, 8) if rows.width > 4096 else (1024, 4)
        tile = Tile(max(TILE_ELEMENTS // columns, 1), columns, VECTOR_BYTES, warps)
        blocks, source = ceil_div(rows.count, tile.rows), operand(x, rows.strides(strides))
        extent, peaks = rows.extent(tile)[:3], min(blocks, _MOST_PEAKS)
        target = (Pointer(FP8, out.data_ptr() % VECTOR_BYTES == 0), ())
        operands = [
            source,
            None if self.per_row else _FLOATS,
            target,
            (Pointer(torch.float32, False), ()),
        ]
        arguments = (extent, Integer(peaks, 32), (self.least, self.most), _MOST_PEAKS, *tile[:2])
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
    yield [(*outer, rows, width)[1:]]


QUANTISE = Operator("quantise", QuantiseCall, results=2)
