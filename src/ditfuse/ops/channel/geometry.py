"""Feature maps as the channel template's operands, and the tiles that cover them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ditfuse.runtime.launch import (
    TILE_ELEMENTS,
    VECTOR_BYTES,
    Operand,
    Pointer,
    broadcast_strides,
    ceil_div,
    column_stride,
    divisor,
    index_bits,
    power_of_two,
    vectored,
)

WARPS = 4


class MapTile(NamedTuple):
    positions: int
    channels: int


def five(values: Sequence[int], filling: int) -> list[int]:
    """Sizes or strides as those of `[B, C, T, H, W]`."""
    return [*values[:2], *[filling] * (5 - len(values)), *values[2:]]


def has_even_rows(tensor: Tensor) -> bool:
    """Whether one stride leads through all of a frame's positions."""
    *_, height, width = five(tensor.shape, 1)
    *_, row, column = five(tensor.stride(), 0)
    return height == 1 or width == 1 or row == width * column


def map_operand(tensor: Tensor, flat: bool) -> Operand:
    """A `flat` one has each frame as a single row."""
    batch, channel, frame, row, column = five(broadcast_strides(tensor, tensor.dim()), 0)
    row, column = (0, column or row) if flat else (row, column)
    planar, vector = channel != 1, VECTOR_BYTES // tensor.element_size()
    outer = [vectored(stride, vector) for stride in (batch, frame, row)]
    inner = (
        (column_stride(column), vectored(channel, vector))
        if planar
        else (vectored(column, vector), 1)
    )
    return Pointer(tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0), (
        *outer,
        *inner,
        int(planar),
    )


def parameter_operand(tensor: Tensor) -> Operand:
    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return Pointer(tensor.dtype, aligned), (0, 0, 0, 0, column_stride(tensor.stride(0)), 0)


def map_tile(channels: int, tensors: Sequence[Tensor], computes: bool) -> MapTile:
    """A tile that is transposed on its way is squarer, so that both of its sides fill sectors."""
    transposed = any(tensor.stride(1) != 1 for tensor in tensors)
    width = min(power_of_two(channels), max(math.gcd(channels, 64 if transposed else 128), 32))
    return MapTile(TILE_ELEMENTS * (4 if transposed and not computes else 2) // width, width)


def grid(shape: Sequence[int], tile: MapTile, flat: bool) -> tuple[int, tuple[object, ...]]:
    """The number of programs for a result, and what each needs to find its place."""
    batch, _, frames, height, width = five(shape, 1)
    blocks, bits = ceil_div(height * width, tile.positions), index_bits(height * width)
    positions = vectored(height * width, 8 if flat else 1, bits)
    place = (divisor(blocks, 32), divisor(frames, 32), positions)
    return batch * frames * blocks, (*place, None if flat else divisor(width, bits))
