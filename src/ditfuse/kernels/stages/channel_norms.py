"""The sum and the norms of the channel template.

NORM describes a norm and PyTorch's order for it. `numbers` is `(eps, factor)`.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.arithmetic import (
    SMALL,
    add,
    divide,
    fma,
    magnitude,
    multiply,
    plus,
    quick_divide,
    rounded,
    rsqrt,
    times,
)
from ditfuse.kernels.stages.maps import channel_span, load_map, load_parameter, prefetch_map
from ditfuse.kernels.stages.reducers import fold, unpair


@triton.jit
def _biased(
    x: tl.tuple, bias: "tl.tuple | None", place: tl.tuple, present: tl.tensor, span: tl.tuple
) -> tl.tensor:
    values = load_map(x, place, present, span)
    if bias is not None:
        values += load_parameter(bias, place, span)
    return values


@triton.jit
def summed(
    x: tl.tuple,
    bias: "tl.tuple | None",
    residual: "tl.tuple | None",
    residual_bias: "tl.tuple | None",
    place: tl.tuple,
    present: tl.tensor,
    span: tl.tuple,
) -> tl.tensor:
    values = _biased(x, bias, place, present, span)
    if residual is not None:
        values += _biased(residual, residual_bias, place, present, span)
    return values


@triton.jit
def _in_turn(parts: tl.tuple) -> tl.tensor:
    total = parts[0]
    for part in tl.static_range(1, len(parts)):
        total += parts[part]
    return total


@triton.jit
def _dealt(sums: tl.tensor, COUNT: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tuple:
    """The first, second and further of each thread's COUNT sums, which lie DISTANCE apart."""
    if COUNT == 1:
        return (sums,)
    else:
        lower, upper = unpair(sums, COUNT // 2 * DISTANCE)
        return _dealt(lower, COUNT // 2, DISTANCE) + _dealt(upper, COUNT // 2, DISTANCE)


@triton.jit
def squares_over_channels(
    x: tl.tuple,
    bias: "tl.tuple | None",
    residual: "tl.tuple | None",
    residual_bias: "tl.tuple | None",
    place: tl.tuple,
    present: tl.tensor,
    channels: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tuple:
    """Each position's sum of squares, and the least `magnitude` of its elements.

    A column of `sums` is a partial sum of a PyTorch thread.
    """
    SUMS: tl.constexpr = NORM.sums
    sums = tl.full((present.shape[0], SUMS), 0.0, tl.float32)
    least = magnitude(sums)
    prefetch_map(x, place, present, channels)
    if residual is not None:
        prefetch_map(residual, place, present, channels)
    for start in tl.range(0, channels, SUMS, loop_unroll_factor=2):
        span = channel_span(start, channels, SUMS)
        values = summed(x, bias, residual, residual_bias, place, present, span)
        least = tl.minimum(least, magnitude(values))
        if NORM.kind == "unit":
            sums = fma(values, values, sums)
        elif NORM.kind == "rsqrt":
            sums = add(sums, values.to(tl.float32) * values.to(tl.float32))
        else:
            sums = add(sums, (values * values).to(tl.float32))
    if NORM.tree.vector == 1:
        lanes = _in_turn(_dealt(sums, 4, NORM.tree.lanes))
    else:
        lanes = _in_turn(_dealt(sums, NORM.tree.vector, 1))
    return tl.reshape(fold(lanes, NORM.tree.group), present.shape[0]), tl.min(least, 1)


@triton.jit
def root_of(statistic: tl.tensor, numbers: tl.tuple, NORM: tl.constexpr) -> tl.tensor:
    """What a position's channels are divided by, from their length or the mean of their squares.

    An "rsqrt" norm multiplies instead.
    """
    if NORM.kind == "unit":
        return tl.where(statistic < numbers[0], numbers[0], statistic)
    elif NORM.kind == "rsqrt":
        return rsqrt(plus(statistic, numbers[0]))
    else:
        root = tl.sqrt_rn(plus(statistic, numbers[0]).to(tl.float32))
        return root.to(statistic.dtype).to(tl.float32)


@triton.jit
def length(
    squares: tl.tensor, least: tl.tensor, numbers: tl.tuple, DTYPE: tl.constexpr, NORM: tl.constexpr
) -> tl.tuple:
    """Each position's `root_of`, and whether `quick_divide` can divide by them."""
    if NORM.kind == "unit":
        statistic = tl.sqrt_rn(squares)
    elif NORM.kind == "rsqrt":
        statistic = squares * numbers[1]
    else:
        statistic = (squares * numbers[1]).to(DTYPE)
    root = root_of(statistic, numbers, NORM)
    usual = (root >= 2.0**-60) & (root <= 2.0**60)
    return root[:, None], tl.min(tl.where(usual, least, 0)) >= SMALL


@triton.jit
def normalised(
    x: tl.tensor,
    divisor: "tl.tuple | None",
    weight: "tl.tuple | None",
    shift: "tl.tuple | None",
    place: tl.tuple,
    span: tl.tuple,
    numbers: tl.tuple,
    NORM: tl.constexpr,
) -> tl.tensor:
    """A group norm's `weight` and `shift` are the coefficients that its statistics gave."""
    if weight is not None:
        weight = load_parameter(weight, place, span)
    if shift is not None:
        shift = load_parameter(shift, place, span)
    if NORM.kind == "group":
        y = (x.to(tl.float32) - shift) * weight if NORM.centred else fma(weight, x, shift)
        y = rounded(y, x.dtype)
    elif NORM.kind == "rsqrt":
        y = rounded(x.to(tl.float32) * divisor[0], x.dtype)
        if weight is not None:
            y = multiply(y, weight)
        if shift is not None:
            y = add(y, shift)
    else:
        if len(divisor) == 1:  # type: ignore[arg-type]
            y = divide(x, divisor[0])
        elif divisor[1]:
            y = quick_divide(x.to(tl.float32), divisor[0])
        else:
            y = divide(x, divisor[0])
        y = rounded(y, x.dtype)
        if NORM.kind == "unit":
            y = multiply(times(y, numbers[1]), weight)
            if shift is None:  # Stock adds 0.0, which changes the sign of a negative zero.
                shift = tl.full((1, 1), 0.0, x.dtype)
            y = add(y, shift)
    return y
