"""The head template backwards, for one tensor: turn back, the norm's derivative, store."""

import triton
import triton.language as tl

from ditfuse.kernels.head import (
    parameter_of,
    partners,
    place_of,
    rotate,
    signed,
    table_of,
    tile_of,
)
from ditfuse.kernels.stages.addressing import load, store
from ditfuse.kernels.stages.arithmetic import add, multiply
from ditfuse.kernels.stages.normalise import finish, norm_gradients, statistics


@triton.jit
def _turned_back(
    dy: tl.tensor, cos: tl.tensor, sin: tl.tensor, DTYPE: tl.constexpr, ROPE: tl.constexpr
) -> tl.tensor:
    """DTYPE is that of what was turned. Each of its two uses gave a term of that dtype."""
    wide = dy.to(tl.float32)
    if ROPE.rounding == "complex":
        return rotate(wide, cos, sin * -1.0, ROPE).to(DTYPE)
    else:
        if ROPE.rounding == "cast":
            cos, sin = cos.to(tl.float32).to(DTYPE), sin.to(tl.float32).to(DTYPE)
        TERM: tl.constexpr = tl.float32 if ROPE.rounding == "addcmul" else DTYPE
        other = partners(multiply(wide, signed(sin, ROPE)).to(TERM), ROPE)
        dx = add(multiply(wide, cos).to(TERM), other)
        if ROPE.width < dy.shape[2]:
            channel = tl.arange(0, dy.shape[2])[None, None, :]
            dx = tl.where(channel < ROPE.width, dx, wide.to(TERM))
        return dx.to(DTYPE)


@triton.jit
def head_backward_kernel(
    dy: tl.tuple,
    x: "tl.tuple | None",
    cos: "tl.tuple | None",
    sin: "tl.tuple | None",
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    dx_out: tl.tuple,
    weight_out: "tl.tuple | None",
    rows: tl.tensor,
    tokens: tl.tuple,
    numbers: tl.tuple,
    NORM: tl.constexpr,
    ROPE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    X: tl.constexpr = dx_out[0].dtype.element_ty
    place = place_of(rows, tokens, COUNT, ROWS, HEADS)
    channel = tl.max_contiguous(tl.arange(0, PADDED), VECTOR)
    tile = tile_of(place, channel, COUNT, WIDTH)
    gradient = load(dy, tile)
    if NORM is not None:
        x = load(x, tile)
    if ROPE is not None:
        cos, sin = table_of(cos, place, channel, ROPE), table_of(sin, place, channel, ROPE)

    if NORM is None:
        gradient = _turned_back(gradient, cos, sin, X, ROPE)
    else:
        if weight is not None:
            weight = parameter_of(weight, place, channel, NORM, WIDTH)
        if bias is not None:
            bias = parameter_of(bias, place, channel, NORM, WIDTH)
        mean, spread = statistics(x, numbers, NORM)
        DTYPE: tl.constexpr = finish(x, mean, spread, weight, bias, NORM).dtype
        if ROPE is not None:
            gradient = _turned_back(gradient, cos, sin, DTYPE, ROPE)
        gradient, again, for_weight = norm_gradients(
            gradient.to(DTYPE), x, mean, spread, weight, None, NORM
        )
        if weight_out is not None:
            store(weight_out, tile, for_weight)
        if NORM.uses_twice:
            gradient = add(gradient.to(X), again.to(X))
    store(dx_out, tile, gradient)
