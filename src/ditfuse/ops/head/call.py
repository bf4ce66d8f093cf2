"""A call of the head template: a norm and a rotation, for q and optionally k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.norm import Norm, check_parameters, from_fields, normalise
from ditfuse.ops.reduction import TOO_WIDE, WIDEST, plan_norm
from ditfuse.ops.rope import Rope, check_rope, rotary_width, rotate, table_axes
from ditfuse.ops.row.call import NORM, RowCall
from ditfuse.runtime import selfcheck
from ditfuse.runtime.call import Plan, Probe, Result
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
from ditfuse.runtime.operator import Operator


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


class HeadCall(NamedTuple):
    q: Tensor
    k: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    q_weight: Tensor | None = None
    q_bias: Tensor | None = None
    k_weight: Tensor | None = None
    k_bias: Tensor | None = None
    pairing: str = ""
    rotary_dim: int | None = None
    rounding: str = ""
    q_kind: str = ""
    q_eps: float = 0.0
    q_rounding: str = ""
    k_kind: str = ""
    k_eps: float = 0.0
    k_rounding: str = ""
    dtype: torch.dtype | None = None  # Of the results, where it is not that of q.

    @property
    def rope(self) -> Rope | None:
        if self.cos is None or self.sin is None:
            return None
        return Rope(self.cos, self.sin, self.pairing, self.rotary_dim, self.rounding)

    def streams(self) -> list[tuple[Tensor, Norm | None]]:
        q_norm = from_fields(self.q_weight, self.q_bias, self.q_kind, self.q_eps, self.q_rounding)
        k_norm = from_fields(self.k_weight, self.k_bias, self.k_kind, self.k_eps, self.k_rounding)
        return [(self.q, q_norm)] + ([] if self.k is None else [(self.k, k_norm)])

    def labels(self) -> Sequence[str]:
        first, prefix = ("x", "") if self.k is None else ("q", "q_")
        norms = (f"{prefix}norm.weight", f"{prefix}norm.bias", "k_norm.weight", "k_norm.bias")
        return (first, "k", "rope.cos", "rope.sin", *norms)

    def check(self) -> list[Result]:
        q, results = self.q, []
        for name, (x, norm) in zip(self.labels(), self.streams()):
            checks.check_float(name, x)
            if x.dim() not in (3, 4):
                raise ValueError(
                    f"{name} has shape {list(x.shape)}; expected [B, S, H, d] or [S, H, d]"
                )
            if x.dtype != q.dtype:
                raise TypeError(f"k has dtype {x.dtype}; expected {q.dtype}, like q")
            if x.shape[:-2] != q.shape[:-2] or x.shape[-1] != q.shape[-1]:
                raise ValueError(
                    f"k has shape {list(x.shape)}; expected q's {list(q.shape)} but for the heads"
                )
            if norm:
                check_parameters(
                    "norm." if name == "x" else f"{name}_norm.", norm, _norm_width(x, norm)
                )
            if rope := self.rope:
                check_rope(rope, name, x)
            results.append(Result(x.shape, self.dtype or x.dtype, (name,)))
        return results

    def reference(self) -> list[Tensor]:
        results = []
        for x, norm in self.streams():
            y = normalise(_norm_rows(x, norm), norm).reshape(x.shape) if norm else x
            y = rotate(y, rope) if (rope := self.rope) else y
            results.append(y.to(self.dtype or x.dtype))
        return results

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.head import head_kernel

        if reason := checks.float64_reason(self):
            return reason
        q, rope, size = self.q, self.rope, self.q.shape[-1]
        streams = [*self.streams(), (q, None)][:2]
        if any(out.numel() == 0 for out in outs):
            return "one of q and k has no heads"
        norms = [plan_norm(norm, x, _norm_width(x, norm)) for x, norm in streams]
        widest = max(_norm_width(x, norm) for x, norm in streams)
        in_parts = _norms_first if any(norm for _, norm in streams) else None
        heads = max(x.shape[-2] for x, _ in streams)
        tables_per_head = rope is not None and table_axes(rope.cos).shape[2] > 1
        tile = head_tile(heads, size, q.element_size(), widest > size, tables_per_head)
        if tile.heads * tile.channels > WIDEST:
            return TOO_WIDE
        if widest > size != tile.channels:
            return Plan(
                None, [f"a norm across heads of size {size} is a kernel of its own"], in_parts
            )

        doubts = [*norms[0].doubts, *norms[1].doubts]
        stage = cos = sin = None
        if rope:
            cos, sin = table_axes(rope.cos), table_axes(rope.sin)
            width = rotary_width(rope, q)
            stage = RopeStage(
                rope.pairing, rope.rounding, width, cos.shape[-1] < width, cos.shape[2]
            )
            if rope.rounding != "products":
                doubts.append(
                    Probe(f"{rope.rounding} rotation", rotates_as_pytorch, (rope.rounding,))
                )
        operands = [
            *(_by_head(t) for t in (q, self.k, cos, sin)),
            *(_norm_parameter(p, size) for p in self[4:8]),
            *(_by_head(t) for t in [*outs, None][:2]),
        ]
        rows = math.prod(q.shape[:-2])
        arguments = (
            Integer(rows, index_bits(rows)),
            divisor(q.shape[-3], index_bits(rows)),
            *(norm.numbers for norm in norms),
            *(norm.stage for norm in norms),
            stage,
            *(x.shape[-2] for x, _ in streams),
            size,
            *tile[:4],
        )
        programs = ceil_div(rows, tile.tokens) * ceil_div(heads, tile.heads)
        return Plan(
            Launch(head_kernel, programs, tile.warps, operands, arguments), doubts, in_parts
        )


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


def _norm_width(x: Tensor, norm: Norm | None) -> int:
    """A norm spans all heads if its parameters do."""
    every_head = x.shape[-2] * x.shape[-1]
    parameters = (norm.weight, norm.bias) if norm else ()
    across = any(p is not None and p.numel() == every_head for p in parameters)
    return every_head if across else x.shape[-1]


def _norm_rows(x: Tensor, norm: Norm) -> Tensor:
    return x if _norm_width(x, norm) == x.shape[-1] else x.flatten(-2)


def _by_head(tensor: Tensor | None) -> Operand | None:
    return None if tensor is None else operand(tensor, broadcast_strides(tensor, 4))


def _norm_parameter(parameter: Tensor | None, size: int) -> Operand | None:
    if parameter is None:
        return None
    return operand(parameter, broadcast_strides(parameter.unflatten(0, (-1, size)), 4), shared=True)


def _norms_first(call: HeadCall, outs: Sequence[Tensor]) -> None:
    """The row template normalises, or leaves that to PyTorch, and the rotation stays a kernel."""
    rotation = HeadCall(call.q, None, call.cos, call.sin, dtype=call.q.dtype)._replace(
        pairing=call.pairing, rotary_dim=call.rotary_dim, rounding=call.rounding
    )
    for (x, norm), out in zip(call.streams(), outs):
        if norm:
            rows = _norm_rows(x, norm)
            dtype = normalise(rows[:0], norm).dtype
            step = RowCall(rows, weight=norm.weight, bias=norm.bias, kind=norm.kind, eps=norm.eps)
            x = NORM(step._replace(rounding=norm.rounding, dtype=dtype), (None,))[0].view(x.shape)
        APPLY_ROPE(rotation._replace(q=x), (out,))


def rotates_as_pytorch(device: torch.device, rounding: str) -> bool:
    """Which product PyTorch fuses into the sum is up to its compiler, and shows in fp32."""
    x, cos, sin = selfcheck.sample(3 * 64, 64, torch.float32, device).chunk(3)
    call = HeadCall(
        x[:, None], None, cos[:, :32], sin[:, :32], pairing="adjacent", rounding=rounding
    )
    return selfcheck.kernel_matches(call)


APPLY_ROPE = Operator("apply_rope", HeadCall)
QK_NORM_ROPE = Operator("qk_norm_rope", HeadCall, results=2)
