"""Rotary position embeddings, with or without a norm before them."""

from torch import Tensor

from ditfuse.ops.checks import out_pair
from ditfuse.ops.head.call import APPLY_ROPE, QK_NORM_ROPE, head_fields
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope


def apply_rope(
    x: Tensor, rope: Rope, *, norm: Norm | None = None, out: Tensor | None = None
) -> Tensor:
    """`rope(norm(x))` for `x` of shape `[B, S, H, d]` or `[S, H, d]`.

    `Rope` gives the formula and its roundings; the result is then rounded to x's dtype. Head-major
    data is a transposed view. `norm` is as in `qk_norm_rope`.
    """
    if rope is None:
        raise TypeError("rope is None; expected a Rope")
    return APPLY_ROPE(head_fields(x, q_norm=norm, rope=rope), (out,))[0]


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    *,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    rope: Rope | None = None,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rope(q_norm(q)), rope(k_norm(k)))` for `[B, S, H, d]` or `[S, H, d]`, in one pass.

    The rotation takes the norm's result as `Norm.rounding` leaves it. A weight or `width` of
    `H * d` normalises across heads; one of `d`, or none, each head. q and k may differ in `H`.
    `out` is a pair, such as slices of the joint text and image buffers.
    """
    if k is None:
        raise TypeError("k is None; expected a tensor")
    outs = (None, None) if out is None else out_pair(out)
    q, k = QK_NORM_ROPE(head_fields(q, k, None, q_norm, k_norm, rope), outs)
    return q, k
