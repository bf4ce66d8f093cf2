"""The row template: add a branch, update norm, gate, add, clip, store, norm, scale, shift, store.

It may go on to quantise that result. A stage whose operand is None is compiled out.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import address, load, locate, row_offset, store
from ditfuse.kernels.stages.arithmetic import add, fma, multiply
from ditfuse.kernels.stages.fp8 import magnitude_bits, scale_for, scaled
from ditfuse.kernels.stages.normalise import finish, statistics

FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    tile: tl.tuple,
    numbers: tl.tuple,
    NORM: tl.constexpr,
) -> tl.tensor:
    mean, scale = statistics(x, numbers, NORM)
    if weight is not None:
        weight = load(weight, tile)
    if bias is not None:
        bias = load(bias, tile)
    return finish(x, mean, scale, weight, bias, NORM)


@triton.jit
def choice_of(index: tl.tuple, choices: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """A bad index stops the kernel as it stops PyTorch's, so the host need not wait to see it."""
    choice = tl.load(index[0] + row_offset(index[1], tile[0]), mask=tile[3], other=0).to(tl.int64)
    known = (choice >= 0) & (choice < choices)
    tl.device_assert(known, "index out of range")
    return tl.where(known, choice, 0)


@triton.jit
def parameter_of(
    operand: tl.tuple,
    table: "tl.tuple | None",
    choice: "tl.tensor | None",
    tile: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tensor:
    if FORM == "picked":
        # A picked operand's last stride steps from one choice to the next.
        pointers = address(operand, tile) + choice * operand[1][len(tile[0]) + 1]
        values = tl.load(pointers, mask=tile[2])
    elif FORM == "broadcast":
        values = load(operand, tile)
    else:
        values = tl.load(operand[0])
    if table is not None:
        values = add(values, load(table, tile))
    return values


@triton.jit
def applied(
    x: tl.tensor, parameter: tl.tensor, FORM: tl.constexpr, MULTIPLY: tl.constexpr
) -> tl.tensor:
    """Scalars do not widen `x`: a tensor is rounded to its dtype first, a number is not."""
    if FORM == "scalar":
        parameter = parameter.to(x.dtype)
    y = multiply(x, parameter) if MULTIPLY else add(x, parameter)
    if FORM == "number":
        y = y.to(x.dtype)
    return y


@triton.jit
def _addcmul(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    y = fma(a, b, total)
    if total.dtype == a.dtype and a.dtype == b.dtype:
        y = y.to(a.dtype)
    return y


@triton.jit
def _quantise(y: tl.tensor, out: tl.tuple, scales: tl.tuple, tile: tl.tuple) -> None:
    bits = tl.max(tl.where(tile[2], magnitude_bits(y), 0), 1, keep_dims=True)
    scale, quick = scale_for(bits, None, y.dtype)
    tl.store(scales[0] + row_offset(scales[1], tile[0]), scale, mask=tile[3])
    store(out, tile, scaled(y, scale, quick))


@triton.jit
def row_kernel(
    x: tl.tuple,
    update: "tl.tuple | None",
    gate: "tl.tuple | None",
    scale: "tl.tuple | None",
    shift: "tl.tuple | None",
    gate_table: "tl.tuple | None",
    scale_table: "tl.tuple | None",
    shift_table: "tl.tuple | None",
    index: "tl.tuple | None",
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    update_weight: "tl.tuple | None",
    update_bias: "tl.tuple | None",
    parallel: "tl.tuple | None",
    residual_out: "tl.tuple | None",
    out: "tl.tuple | None",
    fp8_out: "tl.tuple | None",
    fp8_scales: "tl.tuple | None",
    extent: tl.tuple,
    choices: tl.tensor,
    numbers: tl.tuple,
    update_numbers: tl.tuple,
    NORM: tl.constexpr,
    UPDATE_NORM: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    SHIFT: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    ADDCMUL: tl.constexpr,
    CLIP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    tile = locate(extent, ROWS, COLUMNS, VECTOR)
    y = load(x, tile)
    choice = None
    if index is not None:
        choice = choice_of(index, choices, tile)

    if update is not None:
        branch = load(update, tile)
        if parallel is not None:
            branch = add(branch, load(parallel, tile))
        if UPDATE_NORM is not None:
            branch = _normalise(
                branch, update_weight, update_bias, tile, update_numbers, UPDATE_NORM
            )
        if gate is not None:
            factor = parameter_of(gate, gate_table, choice, tile, GATE)
        if gate is None:
            y = add(y, branch)
        elif ADDCMUL:
            y = _addcmul(y, branch, factor)
        else:
            y = add(y, applied(branch, factor, GATE, MULTIPLY=True))
        y = y.to(residual_out[0].dtype.element_ty)
        if CLIP:  # Comparisons, because minimum and maximum would drop a NaN.
            y = tl.where(y > FP16_MAX, FP16_MAX, tl.where(y < -FP16_MAX, -FP16_MAX, y)).to(y.dtype)
        store(residual_out, tile, y)

    if out is not None:
        if NORM is not None:
            y = _normalise(y, weight, bias, tile, numbers, NORM)
        if scale is not None:
            factor = parameter_of(scale, scale_table, choice, tile, SCALE)
            if PLUS_ONE:
                factor += 1.0
            if not ADDCMUL or shift is None:
                y = applied(y, factor, SCALE, MULTIPLY=True)
        if shift is not None:
            offset = parameter_of(shift, shift_table, choice, tile, SHIFT)
            if ADDCMUL and scale is not None:
                y = _addcmul(offset, y, factor)
            else:
                y = applied(y, offset, SHIFT, MULTIPLY=False)
        store(out, tile, y)
        if fp8_out is not None:
            _quantise(y.to(out[0].dtype.element_ty), fp8_out, fp8_scales, tile)
