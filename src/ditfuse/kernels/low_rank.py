"""The low-rank template: for each adapter, a small matrix product, a scale and a sum.

`down` is `[rows, ranks]` and `up` is `[columns, ranks]`, with the adapters side by side. The
backward kernel adds one adapter's term and its base's to the gradient of their input.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import divide_index
from ditfuse.kernels.stages.arithmetic import add, rounded, times


@triton.jit
def _factors(
    rows: tl.tensor, bounds: tl.tuple, RANKS: tl.constexpr, AXIS: tl.constexpr
) -> tl.tuple:
    """Each adapter's, with its ranks along AXIS. Their loads all start before any is waited for."""
    factors = ()
    for adapter in tl.static_range(len(bounds) - 1):
        rank = tl.expand_dims(bounds[adapter] + tl.arange(0, RANKS[adapter]), 1 - AXIS)
        pointers = tl.expand_dims(rows, AXIS) + rank
        factors += (tl.load(pointers, mask=rank < bounds[adapter + 1], other=0.0),)
    return factors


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
    steps: tl.tensor,
    bounds: tl.tuple,
    scalings: tl.tuple,
    RANKS: tl.constexpr,
    ROUNDS_SCALINGS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adapter i has the ranks from `bounds[i]` to `bounds[i + 1]`, padded to `RANKS[i]`.

    A program takes `steps` tiles below one another, and loads the next while it multiplies.
    """
    strip, tile_column = divide_index(tl.program_id(0), tiles_across)
    column, ranks = tile_column * COLUMNS + tl.arange(0, COLUMNS), bounds[len(bounds) - 1]
    ups = _factors(up[0] + tl.minimum(column, columns - 1).to(tl.int64) * ranks, bounds, RANKS, 0)
    for step in tl.range(0, steps, num_stages=3):
        row = (strip * steps + step) * ROWS + tl.arange(0, ROWS)
        offsets = row.to(tl.int64)[:, None] * columns + column[None, :]
        present = (row < rows)[:, None] & (column < columns)[None, :]
        y = tl.load(x[0] + offsets, mask=present)
        downs = _factors(down[0] + tl.minimum(row, rows - 1).to(tl.int64) * ranks, bounds, RANKS, 1)
        for adapter in tl.static_range(len(scalings)):
            scaling = scalings[adapter]
            if in_memory is not None:
                scaling = tl.load(in_memory[0] + adapter * in_memory[1][0])
            if ROUNDS_SCALINGS:
                scaling = scaling.to(y.dtype).to(tl.float32)
            y += times(rounded(tl.dot(downs[adapter], ups[adapter]), y.dtype), scaling)
        tl.store(out[0] + offsets, y, mask=present)


@triton.jit
def low_rank_backward_kernel(
    dbase: tl.tuple,
    dlow: tl.tuple,
    down: tl.tuple,
    earlier: "tl.tuple | None",
    dx: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    ranks: tl.tensor,
    tiles_across: tl.tuple,
    steps: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Here `down` is the down-projection's weight, `[ranks, columns]`, padded to RANK."""
    strip, tile_column = divide_index(tl.program_id(0), tiles_across)
    column, rank = (tile_column * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.arange(0, RANK)
    across, along = rank[None, :], rank[:, None].to(tl.int64)
    right = tl.load(down[0] + along * columns + column, (along < ranks) & (column < columns), 0.0)
    for step in tl.range(0, steps, num_stages=3):
        row = ((strip * steps + step) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        offsets, present = row * columns + column, (row < rows) & (column < columns)
        last = tl.load(dbase[0] + offsets, mask=present)
        if earlier is not None:
            before = tl.load(earlier[0] + offsets, mask=present)
        left = tl.load(dlow[0] + row * ranks + across, (row < rows) & (across < ranks), 0.0)
        total = rounded(tl.dot(left, right), last.dtype).to(dx[0].dtype.element_ty)
        if earlier is not None:
            total = add(before, total)
        tl.store(dx[0] + offsets, add(total, last), mask=present)
