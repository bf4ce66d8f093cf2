"""Where a program's tile lies, and how operands of any strides are read and written there.

An operand is `(pointer, strides)`: a stride for each leading axis, then the column stride.
A tile is `(coordinates, column, mask, row mask)`, with a coordinate for each leading axis.
Strides are 64-bit, so an offset never overflows.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ditfuse.kernels.stages.arithmetic import COMPILED


@triton.jit
def divide_index(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """Quotient and remainder. A divisor is `(size, multiplier, shift)`: GPUs divide slowly."""
    if index.dtype == tl.int32:
        quotient = ((index.to(tl.int64) * divisor[1]) >> divisor[2]).to(tl.int32)
    else:
        quotient = index // divisor[0]
    return quotient, index - quotient * divisor[0]


@triton.jit
def within(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Which of a tile's rows exist. A lone one always does."""
    return tl.full(row.shape, 1, tl.int1) if row.numel == 1 else row < rows


@triton.jit
def locate(
    extent: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """This program's tile. A thread takes at most VECTOR neighbouring columns."""
    rows, inner_axes, width, blocks = extent[0], extent[1], extent[2], extent[3]
    program = tl.program_id(0).to(rows.dtype)
    column = tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
    if blocks is not None:
        program, block = divide_index(program, blocks)
        column += block * COLUMNS
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    present = within(row, rows)
    coordinates = ()
    for axis in tl.static_range(len(inner_axes)):
        row, coordinate = divide_index(row, inner_axes[len(inner_axes) - 1 - axis])
        coordinates = (coordinate,) + coordinates
    return (row,) + coordinates, column, present & (column < width), present


@triton.jit
def row_offset(strides: tl.tuple, coordinates: tl.tuple) -> tl.tensor:
    offset = coordinates[0] * strides[0]
    for axis in tl.static_range(1, len(coordinates)):
        offset += coordinates[axis] * strides[axis]
    return offset


@triton.jit
def address(operand: tl.tuple, tile: tl.tuple) -> tl.tensor:
    strides = operand[1]
    return operand[0] + row_offset(strides, tile[0]) + tile[1] * strides[len(tile[0])]


@triton.jit
def load(operand: tl.tuple, tile: tl.tuple) -> tl.tensor:
    return tl.load(address(operand, tile), mask=tile[2])


@triton.jit
def store(operand: tl.tuple, tile: tl.tuple, values: tl.tensor) -> None:
    tl.store(address(operand, tile), values.to(operand[0].dtype.element_ty), mask=tile[2])


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Has the cache fetch the 32 bytes around each, and waits for nothing."""
    # On Blackwell, the addresses would make GroupNorm's kernel spill.
    if COMPILED and cuda_capability_geq(8) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
            "=r,l",
            [pointers.to(tl.int64)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_row(first: tl.tensor, WIDTH: tl.constexpr) -> None:
    """From a pointer of shape `[1, 1]` on. The compiler puts a load off until its use."""
    STEP: tl.constexpr = 256 // first.dtype.element_ty.primitive_bitwidth
    column = tl.arange(0, triton.next_power_of_2((WIDTH + STEP - 1) // STEP)) * STEP
    prefetch(first + tl.minimum(column, WIDTH - 1)[None, :])
