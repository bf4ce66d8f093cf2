"""A call of the head template: a norm and a rotation, for q and optionally k."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.head import backward
from ditfuse.ops.head.fields import HeadFields, norm_rows, norm_width
from ditfuse.ops.head.plan import plan_heads
from ditfuse.ops.layout.copies import STRIDED_COPY, CopyCall
from ditfuse.ops.norm import NO_NORM, Norm, to_fields
from ditfuse.ops.reduction import without_derivative
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.call import NORM, row_fields
from ditfuse.runtime.call import Outs, Plan, Result
from ditfuse.runtime.gradients import NEEDED, Derivative, InParts, needed
from ditfuse.runtime.launch import power_of_two
from ditfuse.runtime.operator import Fields, Operator


class HeadCall(HeadFields):
    __slots__ = ()

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        plan = plan_heads(self, outs)
        if isinstance(plan, str) or not (self.q_kind or self.k_kind):
            return plan
        return plan._replace(in_parts=_norms_first)

    def derivative(self, results: Sequence[Result]) -> Derivative | InParts | str:
        if (
            self.v is not None
            or needed(self.cos, self.sin)
            or not all(x.numel() for x, _ in self.streams())
        ):
            return NEEDED
        if reason := checks.dtype_reason(self):
            return reason
        for x, norm in self.streams():
            width, size = norm_width(x, norm), x.shape[-1]
            # The padding of each head would break the order of a norm that spans them.
            if without_derivative(norm, x, width) or width > size != power_of_two(size):
                return InParts(_norms_first)
        return backward.derivative(self)


def head_fields(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    rope: Rope | None = None,
    dtype: torch.dtype | None = None,
    head_major: bool = False,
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
        head_major,
    )  # fmt: skip


def _norms_first(call: HeadCall, outs: Outs) -> list[Tensor]:
    """The row template normalises, or leaves that to PyTorch, and the rotation stays a kernel."""
    rope, results = call.rope, []
    for (x, norm), out in zip(call.streams(), outs):
        if norm:  # As in eager code, its result keeps the dtype that the norm's rounding leaves.
            rows = row_fields(norm_rows(x, norm), norm=norm, as_eager=True)
            x = NORM(rows, (None,))[0].reshape(x.shape)
        results += APPLY_ROPE(head_fields(x, rope=rope, dtype=call.dtype or call.q.dtype), (out,))
    return results if call.v is None else results + STRIDED_COPY(CopyCall(call.v), outs[2:])


APPLY_ROPE = Operator("apply_rope", HeadCall)
QK_NORM_ROPE = Operator("qk_norm_rope", HeadCall, results=2)
QKV_NORM_ROPE = Operator("qkv_norm_rope", HeadCall, results=3)
