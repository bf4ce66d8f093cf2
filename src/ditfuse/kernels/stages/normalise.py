"""The norm stage, and a kernel that exposes its statistics to the self-check.

NORM describes the stage and PyTorch's order for it. `numbers` is `(eps, the factor that turns a sum
into a mean)`.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import load, locate, row_offset
from ditfuse.kernels.stages.arithmetic import add, fma, multiply, rsqrt
from ditfuse.kernels.stages.reducers import fused_mean_square, moments, sum_of_squares, trimmed


@triton.jit
def statistics(x: tl.tensor, numbers: tl.tuple, NORM: tl.constexpr) -> tl.tuple:
    """Each fp32 row's mean (zero for RMS) and reciprocal deviation."""
    x = trimmed(x, NORM.columns)
    mean = tl.full((x.shape[0], 1), 0.0, tl.float32)
    if NORM.kind == "layer":
        mean, variance = moments(x, NORM.width, NORM.merge == "weighted", NORM.idle_warps)
    elif NORM.tree is None:
        variance = fused_mean_square(x, NORM.width)
    else:
        variance = (
            sum_of_squares(x, NORM.width, NORM.tree.lanes, NORM.tree.vector, NORM.tree.group)
            * numbers[1]
        )
    scale = rsqrt(add(variance, numbers[0]))
    # With an axis less, Triton cannot spread a statistic's layout to the whole tile.
    return tl.reshape(mean, x.shape[0]), tl.reshape(scale, x.shape[0])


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
    if NORM.plus_one and weight is not None:
        weight += 1.0
    y = x.to(tl.float32)
    if NORM.kind == "layer":
        y -= mean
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
    mean, scale = statistics(load(x, tile).to(tl.float32), numbers, NORM)
    first = out[0] + row_offset(out[1], tile[0])
    tl.store(first, mean[:, None], mask=tile[3])
    tl.store(first + 1, scale[:, None], mask=tile[3])
