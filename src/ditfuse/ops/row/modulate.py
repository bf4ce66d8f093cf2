"""Modulation and gated residuals. In the formulas, `[z]` is z rounded to the promoted dtype."""

import torch
from torch import Tensor

from ditfuse.ops.checks import check_tensor, out_pair
from ditfuse.ops.norm import Norm
from ditfuse.ops.row.call import GATED_RESIDUAL, MODULATE, RESIDUAL_MODULATE, Parameter, row_fields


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
    addcmul: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`norm(x) * (1 + scale) + shift`, rounded as `[[norm(x)·[1 + scale]] + shift]`.

    `scale` and `shift` broadcast to `x`; None leaves a stage out. `index`, of shape `x.shape[:-1]`,
    picks rows of `[N, C]` parameters, and is an error outside 0 to N - 1. A table is
    added to its parameter first. `plus_one=False` multiplies by `scale` itself. With `addcmul`,
    the product and the sum round once. `out_dtype` is the result's, if it is not to be x's.
    """
    call = row_fields(
        x,
        norm=norm,
        scale=scale,
        scale_table=scale_table,
        plus_one=plus_one,
        shift=shift,
        shift_table=shift_table,
        index=index,
        addcmul=addcmul,
        out_dtype=out_dtype,
    )
    return MODULATE(call, (out,))[0]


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
    addcmul: bool = False,
) -> Tensor:
    """`x + gate * update_norm(update)`, rounded as `[x + [gate·update_norm(update)]]`.

    `gate`, `index`, `gate_table` and `addcmul` are as in `modulate`. With `clip`, an fp16 result
    saturates at ±65504; other dtypes ignore it.
    """
    check_tensor("update", update)
    call = row_fields(
        x,
        update=update,
        update_norm=update_norm,
        gate=gate,
        gate_table=gate_table,
        clip=clip,
        modulated=False,
        index=index,
        addcmul=addcmul,
    )
    return GATED_RESIDUAL(call, (out,))[0]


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
    addcmul: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated_residual`, then `modulate` of its rounded result, in one pass.

    Returns `(residual, modulated)`, with the bits of the two calls. `out` is a pair.
    """
    check_tensor("update", update)
    call = row_fields(
        x,
        update=update,
        update_norm=update_norm,
        gate=gate,
        gate_table=gate_table,
        clip=clip,
        norm=norm,
        scale=scale,
        scale_table=scale_table,
        plus_one=plus_one,
        shift=shift,
        shift_table=shift_table,
        index=index,
        addcmul=addcmul,
        out_dtype=out_dtype,
    )
    residual, modulated = RESIDUAL_MODULATE(call, out_pair(out))
    return residual, modulated
