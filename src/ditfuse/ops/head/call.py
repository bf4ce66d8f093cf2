"""A call of the head template: a norm and a rotation, for q and optionally k."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.head.plan import norm_width, plan_heads
from ditfuse.ops.layout.copies import STRIDED_COPY, CopyCall
from ditfuse.ops.norm import NO_NORM, Norm, check_parameters, from_fields, normalise, to_fields
from ditfuse.ops.rope import Rope, check_rope, rotate
from ditfuse.ops.row.call import NORM, row_fields
from ditfuse.runtime.call import Outs, Plan, Result
from ditfuse.runtime.operator import Fields, Operator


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
    q_width: int | None = None
    k_width: int | None = None
    v: Tensor | None = None  # Copied to a third result, which saves a joint attention a launch.

    @property
    def rope(self) -> Rope | None:
        if self.cos is None or self.sin is None:
            return None
        return Rope(self.cos, self.sin, self.pairing, self.rotary_dim, self.rounding)

    def streams(self) -> list[tuple[Tensor, Norm | None]]:
        q_norm = from_fields(
            self.q_weight, self.q_bias, self.q_kind, self.q_eps, self.q_rounding, self.q_width
        )
        k_norm = from_fields(
            self.k_weight, self.k_bias, self.k_kind, self.k_eps, self.k_rounding, self.k_width
        )
        return [(self.q, q_norm)] + ([] if self.k is None else [(self.k, k_norm)])

    def labels(self) -> Sequence[str]:
        first, prefix = ("x", "") if self.k is None else ("q", "q_")
        norms = (f"{prefix}norm.weight", f"{prefix}norm.bias", "k_norm.weight", "k_norm.bias")
        return (first, "k", "rope.cos", "rope.sin", *norms, "v")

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
                    "norm." if name == "x" else f"{name}_norm.", norm, norm_width(x, norm)
                )
            if rope := self.rope:
                check_rope(rope, name, x)
            results.append(Result(x.shape, self.dtype or x.dtype, (name,)))
        if self.v is not None:
            if self.k is None or (self.v.shape, self.v.dtype) != (self.k.shape, self.k.dtype):
                raise ValueError(f"v has shape {list(self.v.shape)}; expected k's shape and dtype")
            results.append(Result(self.v.shape, self.v.dtype, ("v",)))
        return results

    def reference(self) -> list[Tensor]:
        results = []
        for x, norm in self.streams():
            y = normalise(_norm_rows(x, norm), norm).reshape(x.shape) if norm else x
            y = rotate(y, rope) if (rope := self.rope) else y
            results.append(y.to(self.dtype or x.dtype))
        return results if self.v is None else [*results, self.v]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        plan = plan_heads(self, outs)
        if isinstance(plan, str) or not (self.q_kind or self.k_kind):
            return plan
        return plan._replace(in_parts=_norms_first)


def head_fields(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    rope: Rope | None = None,
    dtype: torch.dtype | None = None,
) -> Fields:
    """The fields of a `HeadCall`. Only this function knows their order; `row_fields` says why."""
    q_weight, q_bias, q_kind, q_eps, q_rounding, q_width = (
        NO_NORM if q_norm is None else to_fields("norm" if k is None else "q_norm", q_norm)
    )
    k_weight, k_bias, k_kind, k_eps, k_rounding, k_width = (
        NO_NORM if k_norm is None else to_fields("k_norm", k_norm)
    )
    cos: Tensor | None
    sin: Tensor | None
    if isinstance(rope, Rope):
        cos, sin = rope.cos, rope.sin
        pairing, rotary_dim, rounding = rope.pairing, rope.rotary_dim, rope.rounding
    elif rope is None:
        cos, sin, pairing, rotary_dim, rounding = None, None, "", None, ""
    else:
        raise TypeError(f"rope is a {type(rope).__name__}; expected a Rope")
    return (
        q, k, cos, sin, q_weight, q_bias, k_weight, k_bias, pairing, rotary_dim, rounding,
        q_kind, q_eps, q_rounding, k_kind, k_eps, k_rounding, dtype, q_width, k_width, v,
    )  # fmt: skip


def _norm_rows(x: Tensor, norm: Norm) -> Tensor:
    return x if norm_width(x, norm) == x.shape[-1] else x.flatten(-2)


def _norms_first(call: HeadCall, outs: Outs) -> list[Tensor]:
    """The row template normalises, or leaves that to PyTorch, and the rotation stays a kernel."""
    rope, results = call.rope, []
    for (x, norm), out in zip(call.streams(), outs):
        if norm:  # As in eager code, its result keeps the dtype that the norm's rounding leaves.
            rows = row_fields(_norm_rows(x, norm), norm=norm, as_eager=True)
            x = NORM(rows, (None,))[0].reshape(x.shape)
        results += APPLY_ROPE(head_fields(x, rope=rope, dtype=call.dtype or call.q.dtype), (out,))
    return results if call.v is None else results + STRIDED_COPY(CopyCall(call.v), outs[2:])


APPLY_ROPE = Operator("apply_rope", HeadCall)
QK_NORM_ROPE = Operator("qk_norm_rope", HeadCall, results=2)
QKV_NORM_ROPE = Operator("qkv_norm_rope", HeadCall, results=3)
