"""The layout template: strided load, select, store. Elements move as integers, whatever they mean.

A selection is stated on `position`, the strides of an imaginary operand whose offset is each
element's place along the sliced axis, or its row's number in a triangle. No discarded element is
read, and each output element is written once.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import address, divide_index, load, locate, row_offset, store


@triton.jit
def _scatter(
    x: tl.tuple, src: tl.tuple, tile: tl.tuple, position: tl.tuple, bounds: tl.tuple
) -> tl.tensor:
    start, length, step, src_stride = bounds[0], bounds[1], bounds[2], bounds[3]
    place = row_offset(position, tile[0]) + tile[1] * position[len(tile[0])]
    inside = (place >= start) & (place < start + length)
    back = start  # How far the element's place in src is before its place in x.
    if step is not None:
        inside &= (place - start) % step == 0
        back = place - (place - start) // step
    inserted = tl.load(address(src, tile) - back * src_stride, mask=tile[2] & inside)
    kept = tl.load(address(x, tile), mask=tile[2] & ~inside)
    return tl.where(inside, inserted, kept)


@triton.jit
def _triangle(
    x: tl.tuple,
    out: tl.tuple,
    tile: tl.tuple,
    kept: tl.tensor,
    extent: tl.tuple,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Keeps the first `kept` columns of each row.

    The one vector that the diagonal crosses goes element by element, so that all others move whole.
    """
    edge = tl.maximum(kept, 0) // VECTOR * VECTOR
    values = tl.load(address(x, tile), mask=tile[2] & (tile[1] < edge), other=0)
    tl.store(
        address(out, tile), values, mask=tile[2] & ((tile[1] < edge) | (tile[1] >= edge + VECTOR))
    )

    column = edge + tl.arange(0, VECTOR)[None, :]
    ours = column // COLUMNS == divide_index(tl.program_id(0).to(extent[0].dtype), extent[3])[1]
    crossed = (tile[0], column, tile[3] & ours & (column < extent[2]))
    store(out, crossed, tl.load(address(x, crossed), mask=crossed[2] & (column < kept), other=0))


@triton.jit
def layout_kernel(
    x: tl.tuple,
    src: "tl.tuple | None",
    out: tl.tuple,
    extent: tl.tuple,
    position: "tl.tuple | None",
    bounds: "tl.tuple | None",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    tile = locate(extent, ROWS, COLUMNS, VECTOR)
    if position is None:
        store(out, tile, load(x, tile))
    elif src is not None:
        store(out, tile, _scatter(x, src, tile, position, bounds))
    else:
        kept = row_offset(position, tile[0]) + bounds[0] + 1
        _triangle(x, out, tile, kept, extent, COLUMNS, VECTOR)
