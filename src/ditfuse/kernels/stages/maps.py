"""How feature maps `[B, C, T, H, W]` of any layout are read and written.

A map is `(pointer, (batch, frame, row, column and channel strides, planar))`, and a per-channel
parameter is a map whose other strides may be 0. A place is `(batch, frame, rows, columns)`, where
the last two have an entry for each of the tile's positions. A tile is `[positions, channels]`.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import prefetch

# Where it knows of no neighbours in memory, Triton 3.6 lays its threads along a tile's first axis,
# and later releases along the last. Those of a planar map must lie along its positions.
_TRANSPOSES = tl.constexpr(not triton.__version__.startswith("3.6."))


@triton.jit
def _pointers(operand: tl.tuple, place: tl.tuple, channel: tl.tensor) -> tl.tensor:
    strides = operand[1]
    first = operand[0] + place[0] * strides[0] + place[1] * strides[1]
    position = place[2] * strides[2] + place[3] * strides[3]
    if _TRANSPOSES and operand[1][5]:
        return first + position[None, :] + channel[:, None] * strides[4]
    else:
        return first + position[:, None] + channel[None, :] * strides[4]


@triton.jit
def load_map(operand: tl.tuple, place: tl.tuple, present: tl.tensor, span: tl.tuple) -> tl.tensor:
    """`span` is the tile's channels and which of them exist. What is absent reads as zero."""
    pointers = _pointers(operand, place, span[0])
    if _TRANSPOSES and operand[1][5]:
        return tl.trans(tl.load(pointers, mask=present[None, :] & span[1][:, None], other=0.0))
    else:
        return tl.load(pointers, mask=present[:, None] & span[1][None, :], other=0.0)


@triton.jit
def prefetch_map(
    operand: tl.tuple, place: tl.tuple, present: tl.tensor, channels: tl.tensor
) -> None:
    """All channels of a channels-last map, so that a loop over them waits for memory only once."""
    if not operand[1][5]:
        STEP: tl.constexpr = 512 // operand[0].dtype.element_ty.primitive_bitwidth
        for start in tl.range(0, channels, 4 * STEP):
            channel = tl.minimum(start + tl.arange(0, 4) * STEP, channels - 1)
            prefetch(tl.where(present[:, None], _pointers(operand, place, channel), operand[0]))


@triton.jit
def store_map(
    operand: tl.tuple, place: tl.tuple, present: tl.tensor, span: tl.tuple, values: tl.tensor
) -> None:
    pointers = _pointers(operand, place, span[0])
    if _TRANSPOSES and operand[1][5]:
        tl.store(pointers, tl.trans(values), mask=present[None, :] & span[1][:, None])
    else:
        tl.store(pointers, values, mask=present[:, None] & span[1][None, :])


@triton.jit
def load_parameter(operand: tl.tuple, place: tl.tuple, span: tl.tuple) -> tl.tensor:
    strides = operand[1]
    first = operand[0] + place[0] * strides[0] + place[1] * strides[1]
    return tl.load(first + span[0] * strides[4], mask=span[1], other=0.0)[None, :]


@triton.jit
def channel_span(start: tl.tensor, channels: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    channel = tl.multiple_of(start, COUNT) + tl.arange(0, COUNT)
    return channel, channel < channels


@triton.jit
def source_index(index: tl.tensor, axis: tl.tuple, MODE: tl.constexpr) -> tl.tuple:
    """Undoes padding. `axis` starts with the size without it, and how much of it comes first.

    It also gives whether the index lies outside of the padding.
    """
    index -= axis[1]
    inside = (index >= 0) & (index < axis[0])
    if MODE == "replicate":
        index = tl.minimum(tl.maximum(index, 0), axis[0] - 1)
    elif MODE == "reflect":
        index = axis[0] - 1 - tl.abs(axis[0] - 1 - tl.abs(index))
    return index, inside
