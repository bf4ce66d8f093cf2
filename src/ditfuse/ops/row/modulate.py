"""Modulation and gated residuals. In the formulas, `[z]` is z rounded to the promoted dtype."""

from typing import Any

import torch
from torch import Tensor

from ditfuse.ops.checks import check_tensor, out_pair
from ditfuse.ops.norm import Norm, to_fields
from ditfuse.ops.row.call import GATED_RESIDUAL, MODULATE, RESIDUAL_MODULATE, RowCall
from ditfuse.runtime.operator import Fields

Parameter = Tensor | float | None
_USUAL_TYPES = (Tensor, type(None), torch.nn.Parameter)


def modulate(
    x: Tensor,
    scale: Parameter,
    shift: Parameter = None,
    *,
    norm: Norm | None = None,
    index: Tensor | None = None,
    scale_table: Tensor | None = None,
    shift_table: Tensor | None = None,
    plus_one: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`norm(x) * (1 + scale) + shift`, rounded as `[[norm(x)·[1 + scale]] + shift]`.

    `scale` and `shift` broadcast to `x`; None leaves a stage out. `index`, of shape `x.shape[:-1]`,
    picks rows of `[N, C]` parameters, and gives NaN where it is outside 0 to N - 1. A table is
    added to its parameter first. `plus_one=False` multiplies by `scale` itself.
    """
    weight, bias, kind, eps, rounding = to_fields("norm", norm)
    call = (
        x, None, None, scale, shift, None, scale_table, shift_table, index,
        weight, bias, None, None, kind, eps, rounding, "", 0.0, "", True, plus_one, False, "", None,
    )  # fmt: skip
    return MODULATE(_with_numbers(call), (out,))[0]


def gated_residual(
    x: Tensor,
    update: Tensor,
    gate: Parameter = None,
    *,
    update_norm: Norm | None = None,
    index: Tensor | None = None,
    gate_table: Tensor | None = None,
    clip: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x + gate * update_norm(update)`, rounded as `[x + [gate·update_norm(update)]]`.

    `gate`, `index` and `gate_table` are as in `modulate`. With `clip`, an fp16 result saturates at
    ±65504; other dtypes ignore it.
    """
    check_tensor("update", update)
    weight, bias, kind, eps, rounding = to_fields("update_norm", update_norm)
    call = (
        x, update, gate, None, None, gate_table, None, None, index,
        None, None, weight, bias, "", 0.0, "", kind, eps, rounding, False, True, clip, "", None,
    )  # fmt: skip
    return GATED_RESIDUAL(_with_numbers(call), (out,))[0]


def residual_modulate(
    x: Tensor,
    update: Tensor,
    gate: Parameter,
    scale: Parameter,
    shift: Parameter = None,
    *,
    norm: Norm | None,
    update_norm: Norm | None = None,
    index: Tensor | None = None,
    gate_table: Tensor | None = None,
    scale_table: Tensor | None = None,
    shift_table: Tensor | None = None,
    plus_one: bool = True,
    clip: bool = False,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated_residual`, then `modulate` of its rounded result, in one pass.

    Returns `(residual, modulated)`, with the bits of the two calls. `out` is a pair.
    """
    check_tensor("update", update)
    weight, bias, kind, eps, rounding = to_fields("norm", norm)
    u_weight, u_bias, u_kind, u_eps, u_rounding = to_fields("update_norm", update_norm)
    call = (
        x, update, gate, scale, shift, gate_table, scale_table, shift_table, index,
        weight, bias, u_weight, u_bias, kind, eps, rounding, u_kind, u_eps, u_rounding,
        True, plus_one, clip, "", None,
    )  # fmt: skip
    residual, modulated = RESIDUAL_MODULATE(_with_numbers(call), out_pair(out))
    return residual, modulated


def _with_numbers(fields: Fields) -> Fields:
    """A `RowCall`'s fields, with each Python number as a tensor so that no value is compiled in."""
    gate, scale, shift = fields[2:5]
    if type(gate) in _USUAL_TYPES and type(scale) in _USUAL_TYPES and type(shift) in _USUAL_TYPES:
        return fields
    call = RowCall(*fields)
    for name, value in (("gate", gate), ("scale", scale), ("shift", shift)):
        if isinstance(value, (int, float)):
            check_tensor("x", call.x)
            if name == "scale" and call.plus_one:  # Python adds in double precision.
                value, call = 1 + value, call._replace(plus_one=False)
            dtype = torch.promote_types(call.x.dtype, torch.float32)
            number: Any = {name: torch.full((), value, dtype=dtype, device=call.x.device)}
            call = call._replace(numbers=f"{call.numbers} {name}", **number)
    return call
