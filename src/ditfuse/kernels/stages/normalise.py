"""The norm stage, its derivative, and a kernel that shows its statistics to the self-check.

NORM describes the stage and PyTorch's order for it. `numbers` is `(eps, the factor that turns a sum
into a mean)`.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import load, locate, row_offset
from ditfuse.kernels.stages.arithmetic import add, fma, multiply, rsqrt
from ditfuse.kernels.stages.reducers import (
    WARP,
    fold,
    fold_both,
    for_each_sum,
    fused_mean_square,
    lane_totals,
    moments,
    plain_total,
    trimmed,
)


@triton.jit
def _as_rows(x: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """A tile of heads has a row for each head, or for each token if the norm spans them."""
    if len(x.shape) == 3:
        COLUMNS: tl.constexpr = x.shape[2] * (1 if NORM.width <= x.shape[2] else x.shape[1])
        x = tl.reshape(x, x.numel // COLUMNS, COLUMNS)
    return trimmed(x, NORM.columns)


@triton.jit
def _beside(statistic: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A value for each row, with the axes to meet the tile."""
    if len(x.shape) == 3:
        return tl.reshape(statistic, x.shape[0], statistic.numel // x.shape[0])[:, :, None]
    else:
        return tl.reshape(statistic, x.shape[0])[:, None]


@triton.jit
def _by_tree(x: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    return plain_total(x, NORM.width, NORM.tree.lanes, NORM.tree.vector, NORM.tree.group)


@triton.jit
def statistics(x: tl.tensor, numbers: tl.tuple, NORM: tl.constexpr) -> tl.tuple:
    """Each row's mean (zero for RMS) and reciprocal deviation."""
    x = _as_rows(x.to(tl.float32), NORM)
    mean = tl.full((x.shape[0], 1), 0.0, tl.float32)
    if NORM.kind == "layer":
        mean, variance = moments(x, NORM.width, NORM.merge == "weighted", NORM.idle_warps)
    elif NORM.tree is None:
        variance = fused_mean_square(x, NORM.width)
    else:
        variance = _by_tree(x * x, NORM) * numbers[1]
    scale = rsqrt(add(variance, numbers[0]))
    # With an axis less, Triton cannot spread a statistic's layout to the whole tile.
    return tl.reshape(mean, x.shape[0]), tl.reshape(scale, x.shape[0])


@triton.jit
def _factor(weight: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM.plus_one == "fp32":
        return weight.to(tl.float32) + 1.0
    elif NORM.plus_one:
        return weight + 1.0
    else:
        return weight


@triton.jit
def finish(
    x: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    weight: "tl.tensor | None",
    bias: "tl.tensor | None",
    NORM: tl.constexpr,
) -> tl.tensor:
    """`x` normalised by its statistics, with weight, bias and rounding."""
    if weight is not None:
        weight = _factor(weight, NORM)
    y, scale = x.to(tl.float32), _beside(scale, x)
    if NORM.kind == "layer":
        y -= _beside(mean, x)
    centred, y = y, y * scale
    if NORM.rounding == "before_weight":
        if weight is None:
            y = y.to(x.dtype)
        else:
            if NORM.kind == "layer":
                y = y.to(x.dtype)
            y = multiply(y.to(weight.dtype), weight)
        if bias is not None:
            y = add(y, bias)
    else:
        if bias is not None and NORM.kind == "layer":  # The last product is fused with the bias.
            if weight is None:  # PyTorch then leaves the first element of each vector unfused.
                first = tl.arange(0, y.shape[len(y.shape) - 1]) % 4 == 0
                y = tl.where(first, add(y, bias), fma(scale, centred, bias))
            else:
                y = fma(weight, y, bias)
        else:
            if weight is not None:
                y = multiply(y, weight)
            if bias is not None:
                y = add(y, bias)
        if NORM.rounding == "output":
            y = y.to(x.dtype)
    return y


@triton.jit
def norm_gradients(
    dy: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    weight: "tl.tensor | None",
    weight_at: "tl.tuple | None",
    NORM: tl.constexpr,
) -> tl.tuple:
    """The derivative of `finish`: x's two terms, and the weight's before its sum.

    The second counts only if the norm uses x twice, and the last only if it takes a plain mean.
    Given its addresses and mask, the weight is read again, so that it takes no registers meanwhile.
    """
    z, r = x.to(tl.float32), _beside(scale, x)
    factor = 1.0 if weight is None else _factor(weight, NORM)
    if NORM.rounding != "before_weight":
        dy = dy.to(tl.float32)
        for_weight = dy * (z * r)
    elif weight is None:
        dy = dy.to(x.dtype)
        for_weight = dy
    else:
        dy = dy.to(weight.dtype)
        for_weight = dy * (z * r).to(weight.dtype)
        dy, factor = dy * factor, 1.0
        if NORM.kind == "layer":
            dy = dy.to(x.dtype)
    dy, factor = dy.to(tl.float32), tl.cast(factor, tl.float32)
    g = dy * factor

    if NORM.tree is not None:
        total = _beside(_by_tree(_as_rows(g * z, NORM), NORM), x)
        dx, again = g * r, total * -0.5 * (r * r * r) * (1.0 / NORM.width) * (z * 2.0)
        if not NORM.uses_twice:
            dx = add(dx, again)
    else:
        if NORM.kind == "layer":
            z -= _beside(mean, x)
        if len(x.shape) == 3:  # Triton 3.9 would give each thread whole heads, in scale's layout.
            each = for_each_sum(_as_rows(tl.broadcast_to(r, x.shape), NORM))
        else:
            each = scale[:, None]
        lanes = lane_totals(_as_rows(g * z, NORM), each, NORM.width)
        if NORM.kind == "layer":  # Both sums come first, so that g need not stay in registers.
            total, plain = fold_both(lanes, lane_totals(_as_rows(g, NORM), 1.0, NORM.width))
        else:
            total = fold(lanes, WARP)
        total = _beside(total, x)
        if weight_at is not None and NORM.rounding != "before_weight":
            weight = tl.load(weight_at[0], mask=weight_at[1], cache_modifier=".ca")
            factor = _factor(weight, NORM).to(tl.float32)
        dx = fma(factor * NORM.width, dy, z * r * (total * -1.0))
        if NORM.kind == "layer":
            dx -= _beside(plain, x)
        dx *= r * (1.0 / NORM.width)
        again = dx
    return dx, again, for_weight


@triton.jit
def statistics_kernel(
    x: tl.tuple,
    out: tl.tuple,
    extent: tl.tuple,
    numbers: tl.tuple,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Writes each row's two statistics side by side."""
    tile = locate(extent, ROWS, COLUMNS, VECTOR)
    mean, scale = statistics(load(x, tile), numbers, NORM)
    first = out[0] + row_offset(out[1], tile[0])
    tl.store(first, mean[:, None], mask=tile[3])
    tl.store(first + 1, scale[:, None], mask=tile[3])
