"""A kernel launch as plain data, and the geometry that the ops' plans share.

Arguments say exactly what a kernel is specialised on, so a new length never means a new kernel:
an `Integer` or a float is passed at run time, and anything else is a compile-time constant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

VECTOR_BYTES = 16
TILE_ELEMENTS = 1024
# A shape with fewer leading axes is padded, so that a batch of one needs no kernel of its own.
_LEADING_AXES = 3
_INT32_LIMIT = 2**31 - 2**16  # Leaves room for the overhang of the last tile.


@dataclass(frozen=True)
class Integer:
    value: int
    bits: int = 64
    multiple_of: int = 1


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    aligned: bool


Operand = tuple[Pointer, tuple[Integer | int, ...]]


class Launch(NamedTuple):
    """`kernel(*operands, *arguments)` on a flat grid. The addresses come with each call."""

    kernel: Any
    programs: int
    warps: int
    operands: Sequence[Operand | None]
    arguments: tuple[object, ...]


class Launches(NamedTuple):
    """Several kernels in turn, which pass values through fp32 scratch buffers.

    Each comes with the places of its operands among the present tensors, the results, the
    scratch buffers and the `further` addresses.
    """

    steps: Sequence[tuple[Launch, Sequence[int]]]
    scratch: Sequence[int]
    """The elements of each buffer."""
    further: Sequence[tuple[int, int]] = ()
    """Each is the place of a tensor, and a number of bytes into it."""


class Tile(NamedTuple):
    """What one program covers, and how many neighbouring columns a thread takes."""

    rows: int
    columns: int
    vector: int
    warps: int


def _variant(argument: object) -> Any:
    """The argument without its run-time values."""
    if isinstance(argument, tuple):
        return tuple(map(_variant, argument))
    if isinstance(argument, Integer):
        return Integer(0, argument.bits, argument.multiple_of)
    return float if isinstance(argument, float) else argument


def variant(launch: Launch | Launches) -> tuple[Any, ...]:
    """All that decides the machine code of a launch."""
    if isinstance(launch, Launches):
        return tuple(variant(step) for step, _ in launch.steps)
    return launch.kernel, launch.warps, _variant((*launch.operands, *launch.arguments))


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def index_bits(*extents: int) -> int:
    return 32 if max(extents) < _INT32_LIMIT else 64


def vectored(value: int, vector: int, bits: int = 64) -> Integer:
    """A run-time integer. The compiler is told if it is a multiple of `vector`."""
    return Integer(value, bits, vector if value % vector == 0 else 1)


def divisor(size: int, bits: int) -> tuple[Integer, Integer, Integer]:
    """`size`, and the multiplier and shift that divide any index below 2³¹ by it."""
    shift = 31 + (size - 1).bit_length()
    return Integer(size, bits), Integer(ceil_div(1 << shift, size)), Integer(shift, 32)


def column_stride(stride: int) -> Integer | int:
    return stride if stride in (0, 1) else Integer(stride)


def broadcast_strides(tensor: Tensor, rank: int) -> list[int]:
    own = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride())]
    return [0] * (rank - len(own)) + own


def operand(
    tensor: Tensor,
    strides: Sequence[int],
    dtype: torch.dtype | None = None,
    *,
    shared: bool = False,
) -> Operand:
    """`tensor` read as `dtype`. A `shared` one is the same for every row, whatever the shape."""
    dtype = dtype or tensor.dtype
    vector = VECTOR_BYTES // dtype.itemsize if strides[-1] == 1 else 1
    leading = [0 if shared and not stride else vectored(stride, vector) for stride in strides[:-1]]
    pointer = Pointer(dtype, vector > 1 and tensor.data_ptr() % VECTOR_BYTES == 0)
    return pointer, (*leading, column_stride(strides[-1]))


class Rows:
    """A shape seen as rows of its last axis, with leading axes merged where all operands allow."""

    def __init__(self, shape: Sequence[int], strides: Sequence[Sequence[int]]) -> None:
        self.width = shape[-1]
        self.count = math.prod(shape[:-1])
        self._axes: list[int] = []
        self._sizes: list[int] = []
        for axis, size in enumerate(shape[:-1]):
            if size == 1:
                continue
            if self._axes and all(s[self._axes[-1]] == s[axis] * size for s in strides):
                self._axes.pop()
                size *= self._sizes.pop()
            self._axes.append(axis)
            self._sizes.append(size)
        self._padding = max(_LEADING_AXES - len(self._axes), 0)

    def strides(self, strides: Sequence[int]) -> list[int]:
        return [0] * self._padding + [strides[axis] for axis in self._axes] + [strides[-1]]

    def programs(self, tile: Tile) -> int:
        return ceil_div(self.count, tile.rows) * ceil_div(self.width, tile.columns)

    def extent(self, tile: Tile, *, fixed_width: bool = False) -> tuple[object, ...]:
        """What `locate` needs: the number of rows, the inner leading axes, the width, and the tiles
        in a row. With `fixed_width`, the width is compiled in and one tile holds a whole row.
        """
        bits = index_bits(self.count, self.width)
        axes = tuple(divisor(size, bits) for size in ([1] * self._padding + self._sizes)[1:])
        if fixed_width:
            return Integer(self.count, bits), axes, self.width, None
        blocks = divisor(ceil_div(self.width, tile.columns), bits)
        return Integer(self.count, bits), axes, vectored(self.width, tile.vector, bits), blocks


def streaming_tile(width: int, itemsize: int) -> Tile:
    """The tile for work without a reduction.

    Finding a row costs a thread as much as moving several vectors, so one warp takes a wide row.
    """
    vector = VECTOR_BYTES // itemsize
    columns = min(max(power_of_two(width), vector), TILE_ELEMENTS)
    warps = min(max(itemsize // 2, 1), 4) if columns == TILE_ELEMENTS else min(2 * itemsize, 4)
    return Tile(TILE_ELEMENTS // columns, columns, vector, warps)
