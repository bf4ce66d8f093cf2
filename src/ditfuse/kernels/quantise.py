"""The quantising template: find the peak, scale, cast to fp8.

A row is read twice, the second time from the cache. One scale for the whole tensor takes a launch
before, which leaves a peak for each of its programs.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import divide_index, row_offset, within
from ditfuse.kernels.stages.arithmetic import divide, quick_divide, to_fp8

FP8_MAX = tl.constexpr(448.0)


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
    """Each row's largest magnitude as an integer, because there a NaN is the largest of all."""
    bits = tl.full((rows[0].shape[0], COLUMNS), 0, tl.int32)
    for start in tl.range(0, width, COLUMNS, loop_unroll_factor=3):
        column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(rows[2] + column, mask=rows[1] & (column < width), other=0.0)
        bits = tl.maximum(bits, values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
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
def quantise_kernel(
    x: tl.tuple,
    peaks: "tl.tuple | None",
    out: tl.tuple,
    scales: tl.tuple,
    extent: tl.tuple,
    peak_count: tl.tensor,
    bounds: tl.tuple,
    MOST_PEAKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x[0].dtype.element_ty
    rows, width = _rows(x, extent, tl.program_id(0), ROWS), extent[2]
    if peaks is None:
        bits = _peak_bits(rows, width, COLUMNS)
    else:
        place = tl.arange(0, MOST_PEAKS)
        found = tl.load(peaks[0] + place, mask=place < peak_count, other=0.0)
        bits = tl.full((ROWS, 1), 0, tl.int32) + tl.max(found.to(tl.int32, bitcast=True))
    peak = bits.to(tl.float32, bitcast=True)
    bounded = tl.where(peak < bounds[0], bounds[0], peak)
    bounded = tl.where(bounded > bounds[1], bounds[1], bounded).to(DTYPE).to(tl.float32)
    scale = (bounded * (1.0 / FP8_MAX)).to(DTYPE).to(tl.float32)
    tl.store(scales[0] + rows[0], scale, mask=rows[1] if peaks is None else rows[0] == 0)

    # A value too small for `quick_divide` becomes a zero of the right sign either way.
    usual = (scale >= 2.0**-60) & (scale <= 2.0**60) & (peak <= 2.0**60)
    quick = tl.min(usual.to(tl.int32)) == 1
    for start in tl.range(0, width, COLUMNS):
        column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        present = rows[1] & (column < width)
        y = tl.load(rows[2] + column, mask=present).to(tl.float32)
        if quick:  # noqa: SIM108  Triton would compute both sides of an expression.
            y = quick_divide(y, scale)
        else:
            y = divide(y, scale)
        tl.store(out[0] + rows[0].to(tl.int64) * width + column, to_fp8(y), mask=present)
