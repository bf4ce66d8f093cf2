"""Plans a launch of the row template."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.reduction import TOO_WIDE, WIDEST, plan_norm, reduction_tile
from ditfuse.ops.row.fields import PARAMETERS, RowFields
from ditfuse.runtime.call import Plan, tensors_of
from ditfuse.runtime.launch import (
    Integer,
    Launch,
    Operand,
    Rows,
    broadcast_strides,
    operand,
    streaming_tile,
)


def plan_rows(
    call: RowFields, outs: Sequence[Tensor], quantised: Sequence[Tensor] = ()
) -> Plan | str:
    """`quantised` may hold the buffers for the last result in fp8, and for its scales."""
    from ditfuse.kernels.row import row_kernel

    x, shape, width = call.x, outs[-1].shape, outs[-1].shape[-1]
    tensors = dict(zip(call.labels(), tensors_of(call)))
    if reason := checks.dtype_reason([*outs, *(t for n, t in tensors.items() if n != "index")]):
        return reason
    tensors["residual_out"] = None if call.update is None else outs[0]
    tensors["out"] = outs[-1] if call.modulated else None
    by_token = [own.view(*shape[:-1], -1) for own in quantised]
    tensors["fp8_out"], tensors["fp8_scales"] = by_token or (None, None)

    # The norm after a residual reads a new tensor, whatever buffer the caller gave for it.
    branch, normalised = (x, x) if call.update is None else (call.update, outs[0])
    if call.update is not None and not call.as_eager:
        normalised = torch.empty(shape, dtype=x.dtype, device="meta")
    norm = plan_norm(call.norm, normalised, normalised.shape[-1], x.device)
    update_norm = plan_norm(
        call.update_norm, branch, branch.shape[-1] if call.update_kind else 0, x.device
    )
    stages = [stage for stage in (norm.stage, update_norm.stage) if stage]
    if any(stage.width != width for stage in stages):
        return "a norm's result is broadcast along its own axis"
    if stages and width > WIDEST:
        return TOO_WIDE
    itemsize, crowded = x.element_size(), call.scale_table is not None
    tile = (
        reduction_tile(stages[0], itemsize, crowded) if stages else streaming_tile(width, itemsize)
    )

    rows, operands = row_operands(call, tensors, shape)
    arguments = (
        rows.extent(tile, fixed_width=bool(stages)),
        Integer(call.choices),
        norm.numbers,
        update_norm.numbers,
        norm.stage,
        update_norm.stage,
        *map(call.form, PARAMETERS),
        call.plus_one,
        call.addcmul,
        call.clip and outs[0].dtype == torch.float16,
        *tile[:3],
    )
    launch = Launch(row_kernel, rows.programs(tile), tile.warps, operands, arguments)
    return Plan(launch, norm.doubts + update_norm.doubts)


def row_operands(
    call: RowFields, tensors: dict[str, Tensor | None], shape: Sequence[int]
) -> tuple[Rows, list[Operand | None]]:
    """Those of a kernel over the rows of that shape, from its tensors by their labels."""
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    strides = {name: _strides(call, name, tensor, len(shape)) for name, tensor in present.items()}
    rows = Rows(shape, list(strides.values()))
    return rows, [
        None if tensor is None else _operand(call, name, tensor, rows.strides(strides[name]))
        for name, tensor in tensors.items()
    ]


def _strides(call: RowFields, name: str, tensor: Tensor, rank: int) -> list[int]:
    if name == "index":
        return [*broadcast_strides(tensor, rank - 1), 0]
    if name in PARAMETERS and call.form(name) == "picked":
        return [0] * (rank - 1) + broadcast_strides(tensor, 2)[1:]
    return broadcast_strides(tensor, rank)


def _operand(call: RowFields, name: str, tensor: Tensor, strides: list[int]) -> Operand:
    if name in PARAMETERS and call.form(name) == "picked":
        pointer, (next_choice, column) = operand(tensor, broadcast_strides(tensor, 2))
        return pointer, (*strides[:-1], column, next_choice)
    return operand(tensor, strides, shared=name.endswith(("weight", "bias")))
