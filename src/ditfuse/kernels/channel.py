"""The channel template: upsample and pad, add biases and a residual, store, norm, activate, store.

A program takes some positions of one frame of the result, and works out where each comes from.
It takes one tile of their channels, or all tiles in turn if it needs their sum of squares.
A stage whose operand is None is compiled out.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.activations import activate
from ditfuse.kernels.stages.addressing import divide_index
from ditfuse.kernels.stages.arithmetic import plus
from ditfuse.kernels.stages.channel_norms import (
    length,
    normalised,
    root_of,
    squares_over_channels,
    summed,
)
from ditfuse.kernels.stages.maps import channel_span, load_map, source_index, store_map


@triton.jit
def _locate(grid: tl.tuple, POSITIONS: tl.constexpr) -> tl.tuple:
    """This program's place in the result, which of its positions exist, and its tile of channels.

    `grid` is the tiles of a frame, the frames, a frame's positions, its width if rows matter, and
    the tiles of channels if each has a program of its own.
    """
    tile, part = tl.program_id(0), 0
    if grid[4] is not None:
        tile, part = divide_index(tile, grid[4])
    # Frames change fastest, so that those that are only copied run beside those that are computed.
    blocks, frame = divide_index(tile, grid[1])
    batch, block = divide_index(blocks, grid[0])
    position = block.to(grid[2].dtype) * POSITIONS + tl.arange(0, POSITIONS)
    if grid[3] is None:
        row, column = 0, position
    else:
        row, column = divide_index(position, grid[3])
    return (batch, frame, row, column), position < grid[2], part


@triton.jit
def _byte(x: tl.tensor) -> tl.tensor:
    """255·x. A sum with 2²³ rounds it half to even, and leaves the integer in the low bits."""
    rounded = plus(x.to(tl.float32) * 255.0, 2.0**23)
    return rounded.to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def channel_kernel(
    x: tl.tuple,
    bias: "tl.tuple | None",
    residual: "tl.tuple | None",
    residual_bias: "tl.tuple | None",
    weight: "tl.tuple | None",
    shift: "tl.tuple | None",
    history: "tl.tuple | None",
    statistic: "tl.tuple | None",
    sum_out: "tl.tuple | None",
    tail_out: "tl.tuple | None",
    out: tl.tuple,
    grid: tl.tuple,
    frames: tl.tuple,
    rows: "tl.tuple | None",
    columns: "tl.tuple | None",
    channels: tl.tensor,
    numbers: tl.tuple,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TIME_MODE: tl.constexpr,
    SPACE_MODE: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """An axis is `(size, padding before, 1 if it is doubled)`.

    `frames` goes on with the history's size, and the result's first frame that is in the tail.
    """
    target, present, part = _locate(grid, POSITIONS)
    first, tiles = part * CHANNELS, 1 if grid[4] is not None else tl.cdiv(channels, CHANNELS)
    row, column, inside, readable = target[2], target[3], present, present
    if rows is not None:
        row, inside_rows = source_index(row, rows, SPACE_MODE)
        column, inside_columns = source_index(column, columns, SPACE_MODE)
        row, column = row >> rows[2], column >> columns[2]
        inside = present & inside_rows & inside_columns
        if SPACE_MODE == "constant":
            readable = inside
    frame, inside_frames = source_index(target[1], frames, TIME_MODE)
    kept, is_kept = (target[0], target[1] - frames[4], row, column), target[1] >= frames[4]

    if TIME_MODE == "constant" and not inside_frames:
        earlier = (target[0], frame + frames[3], row, column)
        remembered = readable & (frame < 0) & (frame + frames[3] >= 0)
        for tile in tl.range(0, tiles):
            span = channel_span(first + tile * CHANNELS, channels, CHANNELS)
            if history is None:
                filling = tl.full((POSITIONS, CHANNELS), 0, out[0].dtype.element_ty)
            else:
                filling = load_map(history, earlier, remembered, span)
            store_map(out, target, present, span, filling)
            if tail_out is not None:
                store_map(tail_out, kept, inside & is_kept, span, filling)
    else:
        place = (
            target[0],
            (frame + frames[2]) >> frames[2],
            row,
            column,
        )  # The first stays single.
        divisor = None
        if statistic is not None:
            one = channel_span(tl.full((), 0, tl.int32), 1, 1)
            divisor = (root_of(load_map(statistic, place, readable, one), numbers, NORM),)
        elif NORM is not None and NORM.kind != "group":
            squares, least = squares_over_channels(
                x, bias, residual, residual_bias, place, readable, channels, NORM
            )
            divisor = length(squares, least, numbers, x[0].dtype.element_ty, NORM)
            tl.debug_barrier()  # The sum may overwrite what other threads have just read.
        for tile in tl.range(0, tiles):
            span = channel_span(first + tile * CHANNELS, channels, CHANNELS)
            y = summed(x, bias, residual, residual_bias, place, readable, span)
            if sum_out is not None:
                store_map(sum_out, place, inside & inside_frames, span, y)
            if NORM is not None:
                y = normalised(y, divisor, weight, shift, place, span, numbers, NORM)
            if ACTIVATION == "byte":
                y = _byte(y)
            elif ACTIVATION != "":
                y = activate(y, ACTIVATION, None).to(y.dtype)
            if rows is not None and SPACE_MODE == "constant":
                y = tl.where(inside[:, None], y, 0)
            y = y.to(out[0].dtype.element_ty)
            store_map(out, target, present, span, y)
            if tail_out is not None:
                store_map(tail_out, kept, inside & is_kept, span, y)


@triton.jit
def squares_kernel(
    x: tl.tuple,
    out: tl.tuple,
    grid: tl.tuple,
    channels: tl.tensor,
    NORM: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """Shows the self-check each position's sum of squares."""
    place, present, _ = _locate(grid, POSITIONS)
    squares, _ = squares_over_channels(x, None, None, None, place, present, channels, NORM)
    store_map(out, place, present, channel_span(tl.full((), 0, tl.int32), 1, 1), squares[:, None])
