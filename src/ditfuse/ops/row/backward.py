"""The backward pass of the row template.

A modulation and a gated branch are both `norm(x) · scale`, so one call serves each in turn.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.norm import norm_gradients, normalise, normalised_dtype
from ditfuse.ops.reduction import NormStage, plan_norm, reduction_tile
from ditfuse.ops.row.fields import RowFields
from ditfuse.ops.row.plan import row_operands
from ditfuse.runtime import choice, settings
from ditfuse.runtime.call import Plan, Probe, Result, tensors_of
from ditfuse.runtime.evidence import same_bits, sample
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.gradients import Derivative, Saved, needed
from ditfuse.runtime.launch import Integer, Launch, streaming_tile
from ditfuse.runtime.operator import Operator

_PROBE_ELEMENTS = 2**14


class RowBackward(NamedTuple):
    """The gradients of `norm(x) · scale`. x is given only if the results depend on it."""

    dy: Tensor
    earlier: Tensor | None = None  # The gradient that x has from later uses, to add this one to.
    x: Tensor | None = None
    scale: Tensor | None = None
    scale_table: Tensor | None = None
    picks: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    kind: str = ""
    eps: float = 0.0
    rounding: str = ""
    plus_one: bool = False
    numbers: str = ""
    dtype: torch.dtype | None = None  # That of x.
    wide: bool = False  # The product was in fp32. Otherwise it had the dtype of dy.
    again: bool = False  # A norm that uses x twice gives its second term as a result of its own.
    for_weight: bool = False  # The next result is the weight's gradient, before its sum.
    for_scale: bool = False  # The last result is that of the scale.

    def labels(self) -> Sequence[str]:
        return "dy", "earlier", "x", "scale", "scale_table", "index", "weight", "bias"

    @property
    def forward(self) -> RowFields:
        own = {name: getattr(self, name) for name in self._fields[3:13]}
        return RowFields(self.dy, **own)

    @property
    def choices(self) -> int:
        return self.forward.choices

    def check(self) -> list[Result]:
        norm, dtype = self.forward.norm, self.dtype or self.dy.dtype
        dtypes = [dtype] * (1 + self.again)
        if self.for_weight and norm:
            dtypes.append(norm.weighted_dtype)
        dtypes += [torch.float32 if self.wide else self.dy.dtype] * self.for_scale
        return [Result(self.dy.shape, own) for own in dtypes]

    def reference(self) -> list[Tensor]:
        forward, x, dtype = self.forward, self.x, self.dtype or self.dy.dtype
        dy, norm = self.dy.float() if self.wide else self.dy, forward.norm
        dn = forward.combined(dy, torch.mul, "scale").to(normalised_dtype(dtype, norm))
        if norm and x is not None:
            results = norm_gradients(x, norm, dn, self.earlier, self.again, self.for_weight)
            x = normalise(x, norm) if self.for_scale else x
        else:
            results = [dn if self.earlier is None else self.earlier + dn]
        return [*results, dy * x] if self.for_scale and x is not None else results

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.row_backward import row_backward_kernel

        forward, dy, width = self.forward, self.dy, self.dy.shape[-1]
        norm = plan_norm(forward.norm, dy if self.x is None else self.x, width, dy.device)
        doubts = norm.doubts
        if norm.stage:
            doubts += (gradient_probe(norm.stage, dy.numel() // width),)
            if self.scale is None and not norm.stage.tree and checks.is_misaligned(dy):
                return checks.MISALIGNED_GRADIENT
        tile = streaming_tile(width, dy.itemsize)
        if norm.stage:  # It holds more than the forward does, but a mean's tree has few lanes.
            tile = reduction_tile(norm.stage, dy.itemsize if norm.stage.tree else 4)
        results = iter(outs)
        wanted = {"dx": True, "again": self.again, "dw": self.for_weight, "ds": self.for_scale}
        tensors = dict(zip(self.labels(), tensors_of(self)))
        tensors |= {name: next(results) if own else None for name, own in wanted.items()}
        rows, operands = row_operands(forward, tensors, dy.shape)
        arguments = (
            rows.extent(tile, fixed_width=bool(norm.stage)),
            Integer(forward.choices),
            norm.numbers,
            norm.stage,
            forward.form("scale"),
            self.plus_one,
            self.wide,
            *tile[:3],
        )
        launch = Launch(row_backward_kernel, rows.programs(tile), tile.warps, operands, arguments)
        return Plan(launch, doubts)


ROW_BACKWARD = Operator("row_backward", RowBackward, results=4)


def gradient_probe(stage: NormStage, rows: int) -> Probe:
    kind = "rms_by_mean" if stage.tree else stage.kind
    question = kind, stage.width, min(rows, 16) if stage.tree else 16
    return Probe(
        f"gradient of a {kind} norm of width {stage.width}", has_pytorch_gradient, question
    )


@experiment(settings.operators)
def has_pytorch_gradient(device: torch.device, kind: str, width: int, rows: int) -> bool:
    """Compares in fp32, because 16 bits would hide nearly every other order or contraction."""
    turns = -(-_PROBE_ELEMENTS // (rows * width))
    data = sample(turns * (2 * rows + 1), width, torch.float32, device)
    for part in data.split(2 * rows + 1):
        dy, x, (weight,) = (own.clone() for own in part.split([rows, rows, 1]))
        call = RowBackward(dy, x=x, weight=weight, kind=kind, eps=1e-6, rounding="output")
        plan = call.plan([dx := torch.empty_like(x)])
        if isinstance(plan, str) or plan.launch is None:
            return False
        choice.bind(plan.launch, device)([own.data_ptr() for own in (dy, x, weight, dx)])
        if not same_bits(dx, call.reference()[0]):
            return False
    return True


class _Product:
    """The derivative of the branch's `update_norm(update) · gate`, or of `norm(x) · scale`."""

    def __init__(self, call: RowFields, of_branch: bool, dtype: torch.dtype) -> None:
        """`dtype` is that of what is normalised."""
        name, prefix = ("gate", "update_") if of_branch else ("scale", "")
        source = "update" if of_branch else "x"
        norm, factor = getattr(call, prefix + "norm"), getattr(call, name)
        self.dtype = call.promoted(normalised_dtype(dtype, norm), name)
        if call.addcmul and factor is not None:
            self.dtype = call.promoted(self.dtype, "x" if of_branch else "shift")
        # The sum is no field, so nothing can give it a term between these two.
        is_field = of_branch or call.update is None
        again = bool(is_field and norm and norm.uses_twice(dtype))
        wanted = again, needed(norm and norm.weight), needed(factor)
        optional = f"{source} again", prefix + "weight", name
        self.terms = [source, *(term for term, own in zip(optional, wanted) if own)]
        self.saved = (
            (source if is_field else 0) if norm or needed(factor) else None,
            *(name, name + "_table", "picks" if call.form(name) == "picked" else None),
            *(prefix + "weight", prefix + "bias"),
        )
        self._options = (
            *(getattr(call, prefix + field) for field in ("kind", "eps", "rounding")),
            call.plus_one and not of_branch,
            "scale" * (call.form(name) == "number"),
            *(dtype, self.dtype == torch.float32, *wanted),
        )
        self._is_idle, self._by_mean = not norm and factor is None, bool(norm and norm.by_mean)

    def __call__(
        self, saved: Saved, dy: Tensor, earlier: Tensor | None = None
    ) -> dict[str, Tensor]:
        if dy.dtype != self.dtype != torch.float32:
            dy = dy.to(self.dtype)
        if self._is_idle and earlier is None:
            return {self.terms[0]: dy}
        call = RowBackward(dy, earlier, *map(saved.get, self.saved), *self._options)  # type: ignore[arg-type]
        # A contiguous gradient decides the layout of a product, except beside a mean's gradient.
        x = None if dy.is_contiguous() and not self._by_mean else call.x
        is_usual = all(map(checks.in_order, (dy, earlier, x)))
        return dict(zip(self.terms, ROW_BACKWARD.in_backward(call, is_usual)))


def derivative(call: RowFields, results: Sequence[Result]) -> Derivative:
    """For a call whose streams have the shape of its results."""
    branch = modulation = None
    terms, saved, constants = ["x"], list[str | int | None](), []
    if call.update is not None:
        branch = _Product(call, True, call.update.dtype)
        if not needed(call.x, call.update, call.gate, call.update_weight):
            branch, constants = None, [0]
    if call.modulated:
        modulation = _Product(
            call, False, call.x.dtype if call.update is None else results[0].dtype
        )
    for part in filter(None, (branch, modulation)):
        terms, saved = terms + part.terms, [*saved, *part.saved]
    shift = call.promoted(modulation.dtype, "shift") if modulation and needed(call.shift) else None
    backward = functools.partial(_backward, branch, modulation, shift)
    return Derivative([*terms, "shift"], saved, backward, constants)


def _backward(
    branch: _Product | None,
    modulation: _Product | None,
    shift: torch.dtype | None,
    saved: Saved,
    *gradients: Tensor | None,
) -> dict[str, Tensor | None]:
    terms: dict[str, Tensor | None] = {"x": gradients[0] if branch else None}
    if modulation and (dy := gradients[-1]) is not None:
        terms |= modulation(saved, dy, terms["x"])
        terms["shift"] = None if shift is None else dy.to(shift)
    if branch and (dx := terms["x"]) is not None:
        terms |= branch(saved, dx)
    return terms
