"""A call of the row template: a gated residual, a norm with modulation, or both in turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.norm import Norm, check_parameters, from_fields, normalise
from ditfuse.ops.reduction import TOO_WIDE, WIDEST, plan_norm, reduction_tile
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.launch import (
    Integer,
    Launch,
    Operand,
    Rows,
    broadcast_strides,
    operand,
    streaming_tile,
)
from ditfuse.runtime.operator import Operator

_PARAMETERS = ("gate", "scale", "shift")
_INDEX_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FP16_MAX = 65504


class RowCall(NamedTuple):
    x: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    gate_table: Tensor | None = None
    scale_table: Tensor | None = None
    shift_table: Tensor | None = None
    picks: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    update_weight: Tensor | None = None
    update_bias: Tensor | None = None
    kind: str = ""
    eps: float = 0.0
    rounding: str = ""
    update_kind: str = ""
    update_eps: float = 0.0
    update_rounding: str = ""
    modulated: bool = True  # Whether there is a result after the residual.
    plus_one: bool = True
    clip: bool = False
    numbers: str = ""  # Names the parameters whose tensor stands for a Python number.
    dtype: torch.dtype | None = None  # Of the result, where it is not that of x.

    @property
    def norm(self) -> Norm | None:
        return from_fields(self.weight, self.bias, self.kind, self.eps, self.rounding)

    @property
    def update_norm(self) -> Norm | None:
        return from_fields(
            self.update_weight,
            self.update_bias,
            self.update_kind,
            self.update_eps,
            self.update_rounding,
        )

    def labels(self) -> Sequence[str]:
        norms = ("weight", "bias", "update_norm.weight", "update_norm.bias")
        return (*self._fields[:8], "index", *norms)

    def form(self, name: str) -> str | None:
        """How a parameter meets the data."""
        parameter = getattr(self, name)
        if parameter is None:
            return None
        if parameter.dim() == 0:
            return "number" if name in self.numbers else "scalar"
        return "picked" if self.picks is not None and parameter.dim() >= 2 else "broadcast"

    def check(self) -> list[Result]:
        x = self.x
        checks.check_axes("x", x, 1)
        for name, tensor in zip(self._fields[:8], self):
            if isinstance(tensor, Tensor):
                checks.check_float(name, tensor)
                if name not in _PARAMETERS or self.form(name) != "picked":
                    checks.check_broadcast(name, tensor, x.shape)
        for name in _PARAMETERS:
            if getattr(self, name + "_table") is not None:
                if self.form(name) not in ("broadcast", "picked"):
                    raise ValueError(f"{name}_table is given; expected {name} to have axes as well")
                checks.check_axes(name + "_table", getattr(self, name + "_table"), 1)
        if self.picks is not None:
            self._check_index(self.picks)
        if norm := self.norm:
            check_parameters("", norm, x.shape[-1])
        if self.update is not None:
            checks.check_axes("update", self.update, 1)
            if norm := self.update_norm:
                check_parameters("update_norm.", norm, x.shape[-1])
                if self.update.shape[-1] != x.shape[-1]:
                    raise ValueError(
                        f"update has width {self.update.shape[-1]}; expected {x.shape[-1]}"
                    )
        result = Result(x.shape, self.dtype or x.dtype, ("x", "update"))
        return [result] * ((self.update is not None) + self.modulated)

    def _check_index(self, index: Tensor) -> None:
        if index.dtype not in _INDEX_DTYPES:
            raise TypeError(f"index has dtype {index.dtype}; expected an integer dtype")
        if index.shape != self.x.shape[:-1]:
            raise ValueError(
                f"index has shape {list(index.shape)}; expected {list(self.x.shape[:-1])}"
            )
        picked = self._picked()
        if not picked:
            raise ValueError("index is given; expected a parameter of shape [N, C] to pick from")
        due = [picked[0][1].shape[0], self.x.shape[-1]]
        for name, rows in picked:
            if rows.shape[0] != due[0] or not checks.broadcasts(rows.shape, due):
                raise ValueError(
                    f"{name} has shape {list(rows.shape)}; expected [N, C] = {due} with index"
                )

    def _picked(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(self, name)) for name in _PARAMETERS if self.form(name) == "picked"]

    def reference(self) -> list[Tensor]:
        y, results = self.x, []
        if self.update is not None:
            branch = normalise(self.update, norm) if (norm := self.update_norm) else self.update
            y = (y + self._apply(branch, torch.mul, "gate")).to(y.dtype).contiguous()
            if self.clip and y.dtype == torch.float16:
                y = y.clip(-_FP16_MAX, _FP16_MAX)
            results.append(y)
        if self.modulated:
            y = normalise(y, norm) if (norm := self.norm) else y
            y = self._apply(self._apply(y, torch.mul, "scale"), torch.add, "shift")
            y = y.to(self.dtype or self.x.dtype)
            results.append(y.clone() if results and y is results[0] else y)
        return results

    def _apply(self, y: Tensor, combine: Callable[[Tensor, Tensor], Tensor], name: str) -> Tensor:
        form, parameter, table = (
            self.form(name),
            getattr(self, name),
            getattr(self, name + "_table"),
        )
        if form is None:
            return y
        if form == "picked" and self.picks is not None:
            parameter = _pick(parameter, self.picks.long())
        if table is not None:
            parameter = parameter + table
        if name == "scale" and self.plus_one:
            parameter = 1 + parameter
        if form == "number":
            return combine(checks.at_least_float32(y), parameter).to(y.dtype)
        return combine(y, parameter.to(y.dtype) if form == "scalar" else parameter)

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.row import row_kernel

        x, width = self.x, self.x.shape[-1]
        if reason := checks.float64_reason(self):
            return reason
        # The norm after a residual reads a new, contiguous tensor.
        normalised = x if self.update is None else x.new_empty(x.shape, device="meta")
        norm = plan_norm(self.norm, normalised, width)
        update_norm = plan_norm(self.update_norm, x if self.update is None else self.update, width)
        stages = [stage for stage in (norm.stage, update_norm.stage) if stage]
        if stages and width > WIDEST:
            return TOO_WIDE
        itemsize, crowded = x.element_size(), self.scale_table is not None
        tile = (
            reduction_tile(stages[0], itemsize, crowded)
            if stages
            else streaming_tile(width, itemsize)
        )

        residual_out = None if self.update is None else outs[0]
        tensors = dict(zip(self._fields[:13], self[:13]))
        tensors |= {"residual_out": residual_out, "out": outs[-1] if self.modulated else None}
        strides = {
            name: self._strides(name, t) for name, t in tensors.items() if isinstance(t, Tensor)
        }
        rows = Rows(x.shape, list(strides.values()))
        operands = [
            self._operand(name, t, rows.strides(strides[name])) if isinstance(t, Tensor) else None
            for name, t in tensors.items()
        ]
        arguments = (
            rows.extent(tile, fixed_width=bool(stages)),
            Integer(min((len(choices) for _, choices in self._picked()), default=0)),
            norm.numbers,
            update_norm.numbers,
            norm.stage,
            update_norm.stage,
            *map(self.form, _PARAMETERS),
            self.plus_one,
            self.clip and x.dtype == torch.float16,
            *tile[:3],
        )
        launch = Launch(row_kernel, rows.programs(tile), tile.warps, operands, arguments)
        norm_alone = all(tensor is None for tensor in (self.update, self.scale, self.shift))
        return Plan(launch, norm.doubts + update_norm.doubts, None if norm_alone else _around_norms)

    def _strides(self, name: str, tensor: Tensor) -> list[int]:
        rank = self.x.dim()
        if name == "picks":
            return [*broadcast_strides(tensor, rank - 1), 0]
        if name in _PARAMETERS and self.form(name) == "picked":
            return [0] * (rank - 1) + broadcast_strides(tensor, 2)[1:]
        return broadcast_strides(tensor, rank)

    def _operand(self, name: str, tensor: Tensor, strides: list[int]) -> Operand:
        if name in _PARAMETERS and self.form(name) == "picked":
            pointer, (next_choice, column) = operand(tensor, broadcast_strides(tensor, 2))
            return pointer, (*strides[:-1], column, next_choice)
        return operand(tensor, strides, shared=name.endswith(("weight", "bias")))


def _pick(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with NaN for an index out of range: an error would need a host sync."""
    with_nan = torch.cat([rows, rows.new_full((1, rows.shape[1]), torch.nan)])
    return with_nan[torch.where((index >= 0) & (index < rows.shape[0]), index, rows.shape[0])]


def _around_norms(call: RowCall, outs: Sequence[Tensor]) -> None:
    """PyTorch normalises, and kernels do the rest."""
    y = call.x

    def part(**fields: object) -> RowCall:
        made = RowCall(y, plus_one=call.plus_one, numbers=call.numbers, picks=call.picks)
        made = made._replace(**fields)  # type: ignore[arg-type]
        return made if made._picked() else made._replace(picks=None)

    if call.update is not None:
        branch = normalise(call.update, norm) if (norm := call.update_norm) else call.update
        residual = part(update=branch, gate=call.gate, gate_table=call.gate_table, clip=call.clip)
        (y,) = GATED_RESIDUAL(residual._replace(modulated=False), outs[:1])
        # The layout decides PyTorch's order.
        if call.kind and (y.storage_offset() or not y.is_contiguous()):
            y = y.clone(memory_format=torch.contiguous_format)
    if call.modulated:
        y = normalise(y, norm) if (norm := call.norm) else y
        tables = {"scale_table": call.scale_table, "shift_table": call.shift_table}
        MODULATE(
            part(scale=call.scale, shift=call.shift, dtype=outs[-1].dtype, **tables), outs[-1:]
        )


NORM = Operator("norm", RowCall)
MODULATE = Operator("modulate", RowCall)
GATED_RESIDUAL = Operator("gated_residual", RowCall)
RESIDUAL_MODULATE = Operator("residual_modulate", RowCall, results=2)
