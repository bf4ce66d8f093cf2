"""The steps of a block, each with the result of its eager expression for any operands.

Hooks and mixed weights can give a branch another batch size or dtype than the stream has, so these
helpers broadcast and promote as PyTorch does.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.models.parts.norms import fusable
from ditfuse.models.parts.projections import prepared_for
from ditfuse.models.parts.remaking import remakable
from ditfuse.ops.norm import Norm, normalised_dtype
from ditfuse.ops.row.call import GATED_RESIDUAL, MODULATE, RESIDUAL_MODULATE, RowCall, row_fields
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.gradients import needed

Operands = dict[str, Any]
"""Keywords of `row_fields`: `gate`, `scale`, `shift`, their tables, `index` and so on."""


def gated(x: Tensor, update: Tensor, gate: Tensor | None = None, **operands: Any) -> Tensor:
    """`x + gate * update`."""
    call = row_fields(x, update=update, gate=gate, modulated=False, as_eager=True, **operands)
    return GATED_RESIDUAL(call, (None,))[0]


def scaled(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, **operands: Any
) -> Tensor:
    """`x * (1 + scale) + shift`."""
    return MODULATE(row_fields(x, scale=scale, shift=shift, as_eager=True, **operands), (None,))[0]


def _modulation(*fields: Any) -> Tensor:
    return MODULATE(fields, (None,))[0]


def modulated(
    module: nn.Module,
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    upcast: bool = False,
    into: object = None,
    **operands: Any,
) -> Tensor:
    """`module(x) * (1 + scale) + shift`. `upcast` feeds it fp32, and rounds to x's dtype.

    `into` may name the layer that gets the result next.
    """
    if norm := fusable(module, x, upcast):
        dtype = x.dtype if upcast else None
        call = row_fields(
            x, norm=norm, scale=scale, shift=shift, dtype=dtype, as_eager=True, **operands
        )
        (y,) = (into is not None and prepared_for(into, call)) or MODULATE(call, (None,))
        return remakable(y, _modulation, *call) if y.requires_grad else y
    return _modulated_apart(module, x, scale, shift, upcast, operands)


def _modulated_apart(
    module: nn.Module,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    upcast: bool,
    operands: Operands,
) -> Tensor:
    y = module(x.float() if upcast else x)
    y = y if scale is None else scaled(y, scale, shift, **operands)
    return y.to(x.dtype) if upcast else y


def residual_modulated(
    x: Tensor,
    update: Tensor,
    gate: Tensor | None,
    module: nn.Module,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    upcast: bool = False,
    update_norm: Norm | None = None,
    gate_table: Tensor | None = None,
    into: object = None,
    **operands: Any,
) -> tuple[Tensor, Tensor]:
    """`gated`, then `modulated`: in one kernel if the stream keeps its dtype and the norm allows.

    With `upcast`, a gated sum is rounded to x's dtype.
    """
    dtype, rounded = x.dtype, upcast and gate is not None
    held = KERNEL_DTYPES if dtype is torch.float32 else (dtype,)
    keeps_dtype = rounded or (
        (update.dtype if update_norm is None else normalised_dtype(update.dtype, update_norm))
        in held
        and (gate is None or gate.dtype in held)
        and (gate_table is None or gate_table.dtype in held)
    )
    if keeps_dtype and (norm := fusable(module, x, upcast)):
        call = row_fields(
            x,
            update=update,
            update_norm=update_norm,
            gate=gate,
            gate_table=gate_table,
            norm=norm,
            scale=scale,
            shift=shift,
            dtype=dtype if upcast else None,
            as_eager=True,
            **operands,
        )
        x, y = (into is not None and prepared_for(into, call)) or RESIDUAL_MODULATE(
            call, (None, None)
        )
        if y.requires_grad:
            remakable(y, _modulation, *RowCall(*call).after_residual(x))
        return x, y
    branch = {"update_norm": update_norm, "gate_table": gate_table, "index": operands.get("index")}
    x = gated(x, update, gate, dtype=dtype if rounded else None, **branch)
    if keeps_dtype:  # The norm has just been found not to be fusable.
        return x, _modulated_apart(module, x, scale, shift, upcast, operands)
    return x, modulated(module, x, scale, shift, upcast=upcast, into=into, **operands)


def per_sample(*parameters: Tensor) -> Sequence[Tensor]:
    """Parameters fit to meet `[B, S, D]`. Only `[B, D]` ones of several samples need new views."""
    return [p.unsqueeze(1) if p.ndim == 2 and p.shape[0] > 1 else p for p in parameters]


def feed_forward(
    x: Tensor,
    attended: Tensor,
    norm: nn.Module,
    mlp: Callable[[Tensor], Tensor],
    parameters: Sequence[Tensor],
    *,
    index: Tensor | None = None,
    clip: bool = False,
) -> Tensor:
    """A stream's way from attention to the end of a double block."""
    gate, shift, scale, mlp_gate = per_sample(*parameters) if index is None else parameters
    x, y = residual_modulated(x, attended, gate, norm, scale, shift, index=index, into=mlp)
    return gated(x, mlp(y), mlp_gate, index=index, clip=clip)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Two `[B, S, D]` streams as one, without a copy if an earlier block left them side by side."""
    batch, tokens, width = first.shape[0], first.shape[1] + second.shape[1], first.shape[2]
    strides = (tokens * width, width, 1)
    if (
        not (torch.compiler.is_dynamo_compiling() or first.requires_grad or second.requires_grad)
        and type(first) is type(second) is Tensor
        and first.stride() == second.stride() == strides
        and (first.dtype, batch) == (second.dtype, second.shape[0])
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() == first.storage_offset() + first.shape[1] * width
    ):
        return first.as_strided((batch, tokens, width), strides)
    return torch.cat([first, second], 1)


def choice_index(second: Tensor, first_rows: int, all_rows: int) -> Tensor:
    """For each token, its sample's row among the first parameters, or the `second` ones after them.

    Either set has a row for each sample, or one row for all.
    """
    rows = torch.arange(all_rows, device=second.device)[:, None]
    return torch.where(second, rows[first_rows:], rows[:first_rows])


def choosing(
    second: Tensor, first_rows: int, parameters: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor | None]:
    """The parameters and their `choice_index`, or else what stock's `where` gives each token.

    That is for when they need gradients, which `where` sums in another order than an index does.
    """
    if not (parameters[0].requires_grad and torch.is_grad_enabled()):
        return parameters, choice_index(second, first_rows, parameters[0].shape[0])
    chosen = second[..., None]
    return [
        torch.where(chosen, p[first_rows:, None], p[:first_rows, None]) for p in parameters
    ], None


class Tabled:
    """Named parameters `[B, S or 1, n, D]`, to which a kernel adds a block's own `[n, D]` table."""

    def __init__(self, values: Tensor, table: Tensor, names: Sequence[str]) -> None:
        pairs: Iterable[tuple[Tensor, Tensor | None]]
        if torch.is_grad_enabled() and needed(values, table):  # Their gradients are summed whole.
            pairs = zip((table + values).unbind(2), repeat(None))
        else:
            pairs = zip(values.unbind(2), table.unbind(0))
        self._parameters = dict(zip(names, pairs))

    def __call__(self, **names: str) -> Operands:
        """`gate="mlp_gate"` gives that parameter as the operands `gate` and `gate_table`."""
        operands: Operands = {}
        for role, name in names.items():
            operands[role], operands[role + "_table"] = self._parameters[name]
        return operands
