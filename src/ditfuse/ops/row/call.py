"""A call of the row template: a gated residual, a norm with modulation, or both in turn."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.norm import NO_NORM, Norm, normalise, to_fields
from ditfuse.ops.reduction import without_derivative
from ditfuse.ops.row import backward
from ditfuse.ops.row.fields import FP16_MAX, PARAMETERS, RowFields
from ditfuse.ops.row.plan import plan_rows
from ditfuse.runtime.call import Outs, Plan, Result
from ditfuse.runtime.gradients import Derivative, InParts, needed
from ditfuse.runtime.operator import Fields, Operator

Parameter = Tensor | float | None

_NO_NUMBERS = (Tensor, type(None), torch.nn.Parameter)


class RowCall(RowFields):
    __slots__ = ()

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        plan = plan_rows(self, outs)
        if isinstance(plan, str) or not (self.kind or self.update_kind):
            return plan
        return plan._replace(in_parts=_around_norms)

    def after_residual(self, total: Tensor) -> "RowCall":
        """The call that modulates its first result."""
        branch: Any = dict.fromkeys(("update", "parallel", "gate", "gate_table", "update_weight"))
        picks = _index_for(self.picks, self.scale, self.shift)
        return self._replace(x=total, picks=picks, update_bias=None, update_kind="", **branch)

    def derivative(self, results: Sequence[Result]) -> Derivative | InParts | str:
        x, update, shape = self.x, self.update, results[0].shape
        if reason := checks.dtype_reason(own for own in self if own is not self.picks):
            return reason
        streams = (x, update, self.parallel, *results)
        if any(own is not None and own.shape != shape for own in streams) or not x.numel():
            return InParts(_as_autograd, "its input is broadcast or empty")
        tables = [getattr(self, name + "_table") for name in PARAMETERS]
        is_composed = self.picks is not None or any(table is not None for table in tables)
        if self.parallel is not None or (is_composed and needed(*self[2:8])):
            return InParts(_operands_first)
        reason = without_derivative(self.norm, x, shape[-1])
        if reason := reason or without_derivative(self.update_norm, update, shape[-1]):  # type: ignore[arg-type]
            return InParts(_around_norms, reason)
        if self.clip and results[0].dtype == torch.float16:
            reason = "its gradient is clipped too, so PyTorch clips it"
            return InParts(_around_norms if self.modulated else _clipping_last, reason)
        return backward.derivative(self, results)


def row_fields(
    x: Tensor,
    *,
    update: Tensor | None = None,
    update_norm: Norm | None = None,
    gate: Parameter = None,
    gate_table: Tensor | None = None,
    clip: bool = False,
    modulated: bool = True,
    norm: Norm | None = None,
    scale: Parameter = None,
    scale_table: Tensor | None = None,
    plus_one: bool = True,
    shift: Parameter = None,
    shift_table: Tensor | None = None,
    index: Tensor | None = None,
    numbers: str = "",
    dtype: torch.dtype | None = None,
    as_eager: bool = False,
    out_dtype: torch.dtype | None = None,
    addcmul: bool = False,
    parallel: Tensor | None = None,
) -> Fields:
    """The fields of a `RowCall`, from the operands of its stages.

    Only this function knows their order. The class itself would add a tenth to an op's host time.
    """
    weight, bias, kind, eps, rounding, width = NO_NORM if norm is None else to_fields("norm", norm)
    update_weight, update_bias, update_kind, update_eps, update_rounding, update_width = (
        NO_NORM if update_norm is None else to_fields("update_norm", update_norm)
    )
    fields = (
        x, update, gate, scale, shift, gate_table, scale_table, shift_table, index,
        weight, bias, update_weight, update_bias,
        kind, eps, rounding, update_kind, update_eps, update_rounding,
        modulated, plus_one, clip, numbers, dtype, width, update_width, as_eager, out_dtype,
        addcmul, parallel,
    )  # fmt: skip
    if type(gate) in _NO_NUMBERS and type(scale) in _NO_NUMBERS and type(shift) in _NO_NUMBERS:
        return fields
    return _with_numbers(fields)


def _with_numbers(fields: Fields) -> RowCall:
    """Turns each number into a tensor, so that no value is compiled into a kernel."""
    call = RowCall(*fields)
    for name in PARAMETERS:
        value = getattr(call, name)
        if isinstance(value, (float, int, Real)):
            checks.check_tensor("x", call.x)
            value = value if isinstance(value, (float, int)) else float(value)
            if name == "scale" and call.plus_one:  # Python adds in double precision.
                value, call = 1 + value, call._replace(plus_one=False)
            dtype = torch.promote_types(call.x.dtype, torch.float32)
            number: Any = {name: torch.full((), value, dtype=dtype, device=call.x.device)}
            call = call._replace(numbers=f"{call.numbers} {name}", **number)
    return call


def _index_for(index: Tensor | None, *parameters: Tensor | None) -> Tensor | None:
    """The index, unless none of these parameters has rows to pick from."""
    picks = index is not None and any(p is not None and p.dim() >= 2 for p in parameters)
    return index if picks else None


def _around_norms(call: RowCall, outs: Outs) -> list[Tensor]:
    """PyTorch normalises, and kernels do the rest."""
    y, dtype, results = call.x, call.out_dtype or call.result_dtype(), []
    if call.update is not None:
        residual = row_fields(
            y,
            update=call.branch(),
            addcmul=call.addcmul,
            gate=call.gate,
            gate_table=call.gate_table,
            clip=call.clip,
            modulated=False,
            index=_index_for(call.picks, call.gate),
            numbers=call.numbers,
            dtype=call.dtype,
            as_eager=call.as_eager,
        )
        (y,) = results = GATED_RESIDUAL(residual, outs[:1])
        if not call.modulated:
            return results
        if outs[0] is not None and (y.storage_offset() or not y.is_contiguous()):
            y = y.clone(memory_format=torch.contiguous_format)  # The layout decides the order.
    if norm := call.norm:
        y = normalise(y, norm)
        finished = call.scale is None and call.shift is None and outs[-1] is None
        if finished and dtype in (None, y.dtype) and (call.as_eager or y.is_contiguous()):
            return [*results, y]
    modulation = row_fields(
        y,
        scale=call.scale,
        scale_table=call.scale_table,
        plus_one=call.plus_one,
        shift=call.shift,
        shift_table=call.shift_table,
        index=_index_for(call.picks, call.scale, call.shift),
        numbers=call.numbers,
        dtype=dtype,
        addcmul=call.addcmul,
        as_eager=call.as_eager,
    )
    return results + MODULATE(modulation, outs[-1:])


def _as_autograd(call: RowCall, outs: Outs) -> list[Tensor]:
    return [y if call.as_eager else y.contiguous() for y in call.reference()]


def _operands_first(call: RowCall, outs: Outs) -> list[Tensor]:
    """PyTorch picks and adds what the operands are made of, and so sums their gradients."""
    plain: Any = {"picks": None, "parallel": None}
    for name in PARAMETERS:
        if call.form(name):
            plain |= {name: call.for_each_row(name), name + "_table": None}
    if call.update is not None and call.parallel is not None:
        plain["update"] = call.update + call.parallel
    if call.update is None:
        return MODULATE(call._replace(**plain), outs)
    return (RESIDUAL_MODULATE if call.modulated else GATED_RESIDUAL)(call._replace(**plain), outs)


def _clipping_last(call: RowCall, outs: Outs) -> list[Tensor]:
    return [GATED_RESIDUAL(call._replace(clip=False), outs)[0].clip(-FP16_MAX, FP16_MAX)]


NORM = Operator("norm", RowCall)
MODULATE = Operator("modulate", RowCall)
GATED_RESIDUAL = Operator("gated_residual", RowCall)
RESIDUAL_MODULATE = Operator("residual_modulate", RowCall, results=2)
