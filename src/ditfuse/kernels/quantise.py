"""The quantising template: find the peak, scale, cast to fp8.

A row is read twice, the second time from the cache. One scale for the whole tensor takes a launch
before, which leaves a peak for each of its programs. A row that SwiGLU makes stays in registers.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.activations import activate
from ditfuse.kernels.stages.addressing import divide_index, prefetch_row, row_offset, within
from ditfuse.kernels.stages.fp8 import magnitude_bits, scale_for, scaled


@triton.jit
def _rows(x: tl.tuple, extent: tl.tuple, block: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The numbers of a block's rows, which of them exist, and their addresses."""
    row = block.to(extent[0].dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    outer, coordinates = row, ()
    for axis in tl.static_range(len(extent[1])):
        outer, coordinate = divide_index(outer, extent[1][len(extent[1]) - 1 - axis])
        coordinates = (coordinate,) + coordinates
    return row, within(row, extent[0]), x[0] + row_offset(x[1], (outer,) + coordinates)


@triton.jit
def _peak_bits(rows: tl.tuple, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    bits = tl.full((rows[0].shape[0], COLUMNS), 0, tl.int32)
    for start in tl.range(0, width, COLUMNS, loop_unroll_factor=3):
        column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(rows[2] + column, mask=rows[1] & (column < width), other=0.0)
        bits = tl.maximum(bits, magnitude_bits(values))
    return tl.max(bits, 1, keep_dims=True)


@triton.jit
def peaks_kernel(
    x: tl.tuple,
    peaks: tl.tuple,
    extent: tl.tuple,
    blocks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bits = tl.full((ROWS, 1), 0, tl.int32)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0)):
        rows = _rows(x, extent, tl.cast(block, tl.int32), ROWS)
        bits = tl.maximum(bits, _peak_bits(rows, extent[2], COLUMNS))
    tl.store(peaks[0] + tl.program_id(0), tl.max(bits).to(tl.float32, bitcast=True))


@triton.jit
def _made(
    gate: tl.tuple,
    up: tl.tuple,
    before: "tl.tuple | None",
    extent: tl.tuple,
    WIDTHS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """`before` and then SwiGLU, as pieces of values, of their columns, and of which ones exist."""
    rows, pieces = _rows(gate, extent, tl.program_id(0), ROWS), ()
    ups = _rows(up, extent, tl.program_id(0), ROWS)[2]
    if ROWS == 1:
        prefetch_row(rows[2], WIDTHS[1])
        prefetch_row(ups, WIDTHS[1])
    for start in tl.static_range(0, WIDTHS[0], COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        present = rows[1] & (column < WIDTHS[0])
        values = tl.load(_rows(before, extent, tl.program_id(0), ROWS)[2] + column, present, 0.0)
        pieces += ((values, column, present),)
    for start in tl.static_range(0, WIDTHS[1], COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        present = rows[1] & (column < WIDTHS[1])
        x = tl.load(rows[2] + column, present, 0.0)
        values = activate(x, "silu", None).to(x.dtype) * tl.load(ups + column, present, 0.0)
        pieces += ((values, WIDTHS[0] + column, present),)
    return pieces


@triton.jit
def quantise_kernel(
    x: tl.tuple,
    up: "tl.tuple | None",
    before: "tl.tuple | None",
    peaks: "tl.tuple | None",
    out: tl.tuple,
    scales: tl.tuple,
    extent: tl.tuple,
    peak_count: tl.tensor,
    bounds: tl.tuple,
    WIDTHS: tl.constexpr,
    MOST_PEAKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `up`, x is SwiGLU's gate, and WIDTHS has those of `before` and of x."""
    rows, width = _rows(x, extent, tl.program_id(0), ROWS), extent[2]
    if up is not None:
        pieces = _made(x, up, before, extent, WIDTHS, ROWS, COLUMNS)
        bits = magnitude_bits(pieces[0][0])
        for piece in tl.static_range(1, len(pieces)):
            bits = tl.maximum(bits, magnitude_bits(pieces[piece][0]))
        bits = tl.max(bits, 1, keep_dims=True)
    elif peaks is None:
        bits = _peak_bits(rows, width, COLUMNS)
    else:
        place = tl.arange(0, MOST_PEAKS)
        found = tl.load(peaks[0] + place, mask=place < peak_count, other=0.0)
        bits = tl.full((ROWS, 1), 0, tl.int32) + tl.max(found.to(tl.int32, bitcast=True))
    scale, quick = scale_for(bits, bounds, x[0].dtype.element_ty)
    tl.store(scales[0] + rows[0], scale, mask=rows[1] if peaks is None else rows[0] == 0)

    if up is not None:
        first = out[0] + rows[0].to(tl.int64) * (WIDTHS[0] + WIDTHS[1])
        for piece in tl.static_range(len(pieces)):
            own = pieces[piece]
            tl.store(first + own[1], scaled(own[0], scale, quick), mask=own[2])
    else:
        for start in tl.range(0, width, COLUMNS):
            column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
            present = rows[1] & (column < width)
            y = scaled(tl.load(rows[2] + column, mask=present), scale, quick)
            tl.store(out[0] + rows[0].to(tl.int64) * width + column, y, mask=present)
