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
_REREAD_BYTES = 18 * 2**10
"""If each program reads more than this twice, the first reads have left the cache by then."""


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
    planar = [tensor.stride(1) != 1 for tensor in tensors]
    width = 16 if all(planar) else max(math.gcd(channels, 64 if any(planar) else 128), 32)
    width = min(width, power_of_two(channels))
    is_copy = any(planar) and not computes
    return MapTile(TILE_ELEMENTS * (4 if is_copy else 2) // width, width)


def summing_tile(channels: int, maps: Sequence[Tensor], read_bytes: int, sums: int) -> MapTile:
    """For a norm that reads `read_bytes` of each position twice, and keeps so many partial sums."""
    positions, width = map_tile(channels, maps, computes=True)
    if all(tensor.stride(1) == 1 for tensor in maps):
        fitting = power_of_two(_REREAD_BYTES // read_bytes + 1) // 2
        width = min(2 * TILE_ELEMENTS // min(max(fitting, 16), 64), power_of_two(channels))
        positions = 2 * TILE_ELEMENTS // width
    if sums > 2 * width:  # They must fit the registers too.
        positions = max(positions * 2 * width // sums, 16)
    return MapTile(positions, width)


def grid(
    shape: Sequence[int], tile: MapTile, flat: bool, all_channels: bool
) -> tuple[int, tuple[object, ...]]:
    """The number of programs for a result, and what each needs to find its place."""
    batch, channels, frames, height, width = five(shape, 1)
    blocks, bits = ceil_div(height * width, tile.positions), index_bits(height * width)
    parts = 1 if all_channels else ceil_div(channels, tile.channels)
    return batch * frames * blocks * parts, (
        divisor(blocks, 32),
        divisor(frames, 32),
        vectored(height * width, 8 if flat else 1, bits),
        None if flat else divisor(width, bits),
        None if all_channels else divisor(parts, 32),
    )
