"""Plans a launch of the head template."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.head.fields import HeadFields, norm_width
from ditfuse.ops.reduction import TOO_WIDE, WIDEST, plan_norm
from ditfuse.ops.rope import rotary_width, table_axes
from ditfuse.runtime.call import Plan
from ditfuse.runtime.launch import (
    TILE_ELEMENTS,
    VECTOR_BYTES,
    Integer,
    Launch,
    Operand,
    broadcast_strides,
    ceil_div,
    divisor,
    index_bits,
    operand,
    power_of_two,
)


@dataclass(frozen=True)
class RopeStage:
    """The compile-time description of a rotation."""

    pairing: str
    rounding: str
    width: int
    compact: bool
    heads: int


class HeadTile(NamedTuple):
    tokens: int
    heads: int
    channels: int
    vector: int
    warps: int


def plan_heads(call: HeadFields, outs: Sequence[Tensor]) -> Plan | str:
    from ditfuse.kernels.head import head_kernel

    if reason := checks.dtype_reason(call):
        return reason
    q, rope, size = call.q, call.rope, call.q.shape[-1]
    streams = [*call.streams(), (q, None)][:2]
    if any(out.numel() == 0 for out in outs):
        return "one of q and k has no heads"
    norms = [plan_norm(norm, x, norm_width(x, norm), q.device) for x, norm in streams]
    across_heads = max(norm_width(x, norm) for x, norm in streams) > size
    heads = max(x.shape[-2] for x, _ in streams)
    tables_per_head = rope is not None and table_axes(rope.cos).shape[2] > 1
    tile = head_tile(heads, size, q.element_size(), across_heads, tables_per_head)
    if tile.heads * tile.channels > WIDEST:
        return TOO_WIDE
    if across_heads and size != tile.channels:  # The padding of each head would break the order.
        return Plan(None)

    stage, cos, sin = rope_stage(call)
    parameters = call.q_weight, call.q_bias, call.k_weight, call.k_bias
    operands = [
        *map(by_head, (q, call.k, cos, sin)),
        *(norm_parameter(parameter, size) for parameter in parameters),
        *map(by_head, (call.v, *[*outs, None, None][:3])),
    ]
    programs, grid = head_grid(q, heads, tile)
    arguments = (
        *grid,
        *(norm.numbers for norm in norms),
        *(norm.stage for norm in norms),
        stage,
        *(x.shape[-2] for x, _ in streams),
        size,
        *tile[:4],
    )
    launch = Launch(head_kernel, programs, tile.warps, operands, arguments)
    return Plan(launch, norms[0].doubts + norms[1].doubts)


def rope_stage(call: HeadFields) -> tuple[RopeStage | None, Tensor | None, Tensor | None]:
    """The stage, and its tables with all their axes."""
    if not (rope := call.rope):
        return None, None, None
    cos, sin, width = table_axes(rope.cos), table_axes(rope.sin), rotary_width(rope, call.q)
    return (
        RopeStage(rope.pairing, rope.rounding, width, cos.shape[-1] < width, cos.shape[2]),
        cos,
        sin,
    )


def head_grid(x: Tensor, heads: int, tile: HeadTile) -> tuple[int, tuple[object, ...]]:
    """The number of programs, and what each needs to find its place."""
    rows = math.prod(x.shape[:-2])
    grid = Integer(rows, index_bits(rows)), divisor(x.shape[-3], index_bits(rows))
    return ceil_div(rows, tile.tokens) * ceil_div(heads, tile.heads), grid


def head_tile(heads: int, size: int, itemsize: int, across_heads: bool, crowded: bool) -> HeadTile:
    """A `crowded` kernel holds a table entry for each element, and needs more threads."""
    channels, block = max(power_of_two(size), 4), power_of_two(heads)
    if not across_heads:
        block = min(block, max(TILE_ELEMENTS // channels, 1))
    elements = max(block * channels, TILE_ELEMENTS)
    vector, warps = VECTOR_BYTES // itemsize, itemsize // 2
    if elements > TILE_ELEMENTS:  # As in `reduction_tile`, the threads span 512 columns.
        vector, warps = (4, 4) if crowded or elements * itemsize > 16384 or vector == 4 else (8, 2)
    return HeadTile(elements // (block * channels), block, channels, vector, warps)


def by_head(tensor: Tensor | None) -> Operand | None:
    return None if tensor is None else operand(tensor, broadcast_strides(tensor, 4))


def norm_parameter(parameter: Tensor | None, size: int) -> Operand | None:
    if parameter is None:
        return None
    return operand(parameter, broadcast_strides(parameter.unflatten(0, (-1, size)), 4), shared=True)
