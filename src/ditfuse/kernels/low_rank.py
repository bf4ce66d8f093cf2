"""The low-rank template: for each adapter, a small matrix product, a scale and a sum.

`down` is `[rows, ranks]` and `up` is `[columns, ranks]`, with the adapters side by side.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import divide_index
from ditfuse.kernels.stages.arithmetic import rounded, times


@triton.jit
def _factors(
    downs: tl.tensor, ups: tl.tensor, first: tl.tensor, end: tl.tensor, RANKS: tl.constexpr
) -> tl.tuple:
    rank = first + tl.arange(0, RANKS)
    left = tl.load(downs + rank[None, :], mask=rank[None, :] < end, other=0.0)
    return left, tl.load(ups + rank[:, None], mask=rank[:, None] < end, other=0.0)


@triton.jit
def low_rank_kernel(
    x: tl.tuple,
    down: tl.tuple,
    up: tl.tuple,
    in_memory: "tl.tuple | None",
    out: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    tiles_across: tl.tuple,
    bounds: tl.tuple,
    scalings: tl.tuple,
    RANKS: tl.constexpr,
    ROUNDS_SCALINGS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adapter i has the ranks from `bounds[i]` to `bounds[i + 1]`, padded to `RANKS[i]`."""
    tile_row, tile_column = divide_index(tl.program_id(0), tiles_across)
    row, column = (
        tile_row * ROWS + tl.arange(0, ROWS),
        tile_column * COLUMNS + tl.arange(0, COLUMNS),
    )
    offsets = row.to(tl.int64)[:, None] * columns + column[None, :]
    present = (row < rows)[:, None] & (column < columns)[None, :]
    y = tl.load(x[0] + offsets, mask=present)

    ranks = bounds[len(bounds) - 1]
    downs = down[0] + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * ranks
    ups = up[0] + tl.minimum(column, columns - 1).to(tl.int64)[None, :] * ranks
    factors = ()  # All are asked for at once, so that their waits overlap.
    for adapter in tl.static_range(len(scalings)):
        factors += (_factors(downs, ups, bounds[adapter], bounds[adapter + 1], RANKS[adapter]),)
    for adapter in tl.static_range(len(scalings)):
        product = tl.dot(factors[adapter][0], factors[adapter][1])
        scaling = scalings[adapter]
        if in_memory is not None:
            scaling = tl.load(in_memory[0] + adapter * in_memory[1][0])
        if ROUNDS_SCALINGS:
            scaling = scaling.to(y.dtype).to(tl.float32)
        y += times(rounded(product, y.dtype), scaling)
    tl.store(out[0] + offsets, y, mask=present)
