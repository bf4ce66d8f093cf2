"""Rotary position embeddings, with or without a norm before them."""

from torch import Tensor

from ditfuse.ops.checks import check_tensor, out_pair
from ditfuse.ops.head.call import APPLY_ROPE, QK_NORM_ROPE
from ditfuse.ops.norm import Norm, to_fields
from ditfuse.ops.rope import Rope
from ditfuse.runtime.operator import Fields


def apply_rope(
    x: Tensor, rope: Rope, *, norm: Norm | None = None, out: Tensor | None = None
) -> Tensor:
    """`rope(norm(x))` for `x` of shape `[B, S, H, d]` or `[S, H, d]`.

    `Rope` gives the formula and its roundings; the result is then rounded to x's dtype. Head-major
    data is a transposed view. `norm` is as in `qk_norm_rope`.
    """
    if rope is None:
        raise TypeError("rope is None; expected a Rope")
    return APPLY_ROPE(_call(x, None, rope, "norm", norm, None), (out,))[0]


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

    The rotation takes the norm's result as `Norm.rounding` leaves it. A weight of length `H * d`
    normalises across heads; one of length `d`, or none, each head. q and k may differ in `H`.
    `out` is a pair, such as slices of the joint text and image buffers.
    """
    check_tensor("k", k)
    q, k = QK_NORM_ROPE(_call(q, k, rope, "q_norm", q_norm, k_norm), out_pair(out))
    return q, k


def _call(
    q: Tensor,
    k: Tensor | None,
    rope: Rope | None,
    name: str,
    q_norm: Norm | None,
    k_norm: Norm | None,
) -> Fields:
    """The fields of a `HeadCall`."""
    q_weight, q_bias, q_kind, q_eps, q_rounding = to_fields(name, q_norm)
    k_weight, k_bias, k_kind, k_eps, k_rounding = to_fields("k_norm", k_norm)
    cos, sin, pairing, rotary_dim, rounding = None, None, "", None, ""
    if isinstance(rope, Rope):
        cos, sin = rope.cos, rope.sin
        pairing, rotary_dim, rounding = rope.pairing, rope.rotary_dim, rope.rounding
    elif rope is not None:
        raise TypeError(f"rope is a {type(rope).__name__}; expected a Rope")
    return (
        q, k, cos, sin, q_weight, q_bias, k_weight, k_bias, pairing, rotary_dim, rounding,
        q_kind, q_eps, q_rounding, k_kind, k_eps, k_rounding, None,
    )  # fmt: skip
