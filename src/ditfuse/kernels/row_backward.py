"""The row template backwards: scale, the norm's derivative, add, store.

The sums across rows are PyTorch's, so a scale or weight gets its gradient for each element.
"""

import triton
import triton.language as tl

from ditfuse.kernels.row import applied, choice_of, parameter_of
from ditfuse.kernels.stages.addressing import address, load, locate, prefetch_row, row_offset, store
from ditfuse.kernels.stages.arithmetic import add, multiply
from ditfuse.kernels.stages.normalise import finish, norm_gradients, statistics


@triton.jit
def row_backward_kernel(
    dy: tl.tuple,
    earlier: "tl.tuple | None",
    x: "tl.tuple | None",
    scale: "tl.tuple | None",
    scale_table: "tl.tuple | None",
    index: "tl.tuple | None",
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    dx_out: tl.tuple,
    again_out: "tl.tuple | None",
    weight_out: "tl.tuple | None",
    scale_out: "tl.tuple | None",
    extent: tl.tuple,
    choices: tl.tensor,
    numbers: tl.tuple,
    NORM: tl.constexpr,
    SCALE: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    tile = locate(extent, ROWS, COLUMNS, VECTOR)
    if NORM is not None and ROWS == 1:
        prefetch_row(dy[0] + row_offset(dy[1], tile[0]), NORM.width)
        if earlier is not None:
            prefetch_row(earlier[0] + row_offset(earlier[1], tile[0]), NORM.width)
    gradient = load(dy, tile)
    if WIDE:
        gradient = gradient.to(tl.float32)
    if x is not None:
        x = load(x, tile)
        y = x
    if NORM is not None:
        mean, spread = statistics(x, numbers, NORM)
        weight_at = None
        if weight is not None:
            weight_at = address(weight, tile), tile[2]
            weight = load(weight, tile)
        if bias is not None:
            bias = load(bias, tile)
        y = finish(x, mean, spread, weight, bias, NORM)
    if scale_out is not None:
        store(scale_out, tile, multiply(gradient, y))

    if scale is not None:
        choice = None
        if index is not None:
            choice = choice_of(index, choices, tile)
        factor = parameter_of(scale, scale_table, choice, tile, SCALE)
        if PLUS_ONE:
            factor += 1.0
        gradient = applied(gradient, factor, SCALE, MULTIPLY=True)

    if NORM is not None:
        gradient, again, for_weight = norm_gradients(
            gradient.to(y.dtype), x, mean, spread, weight, weight_at, NORM
        )
        if weight_out is not None:
            store(weight_out, tile, for_weight)
    gradient = gradient.to(dx_out[0].dtype.element_ty)
    if earlier is not None:
        gradient = add(load(earlier, tile), gradient)
    if again_out is not None:
        store(again_out, tile, again)
    elif NORM is not None and NORM.uses_twice:
        gradient = add(gradient, again.to(gradient.dtype))
    store(dx_out, tile, gradient)
