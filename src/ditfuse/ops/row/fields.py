"""The operands of the row template: what is valid, and the reference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.norm import Norm, check_parameters, from_fields, normalise
from ditfuse.runtime.call import INDEX_DTYPES, KERNEL_DTYPES, Result, with_tensors

PARAMETERS = ("gate", "scale", "shift")
_BROADCASTING = ("x", "update", *PARAMETERS, *(f"{name}_table" for name in PARAMETERS))
FP16_MAX = 65504


class RowFields(NamedTuple):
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
    dtype: torch.dtype | None = None  # Of the results, in place of the usual one.
    width: int | None = None
    update_width: int | None = None
    # The results take the shape, dtype and strides that the eager expression gives them, rather
    # than those of x. Recipes ask for this, so that they accept whatever stock's code accepts.
    as_eager: bool = False
    out_dtype: torch.dtype | None = None  # Of the modulated result alone.
    addcmul: bool = False  # A product and the sum that follows it round once.
    parallel: Tensor | None = None  # A second branch, which is added to the update first.

    @property
    def norm(self) -> Norm | None:
        return from_fields(self.weight, self.bias, self.kind, self.eps, self.rounding, self.width)

    @property
    def update_norm(self) -> Norm | None:
        return from_fields(
            self.update_weight,
            self.update_bias,
            self.update_kind,
            self.update_eps,
            self.update_rounding,
            self.update_width,
        )

    def labels(self) -> Sequence[str]:
        return (
            *_BROADCASTING,
            "index",
            "weight",
            "bias",
            "update_norm.weight",
            "update_norm.bias",
            "parallel",
        )

    def form(self, name: str) -> str | None:
        """How a parameter meets the data."""
        parameter = getattr(self, name)
        if parameter is None:
            return None
        if parameter.dim() == 0:
            return "number" if name in self.numbers else "scalar"
        return "picked" if self.picks is not None and parameter.dim() >= 2 else "broadcast"

    def picked(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(self, name)) for name in PARAMETERS if self.form(name) == "picked"]

    @property
    def choices(self) -> int:
        """The rows that an index may pick from."""
        return min((rows.shape[0] for _, rows in self.picked()), default=0)

    def check(self) -> list[Result]:
        x = self.x
        checks.check_axes("x", x, 1)
        if norm := self.norm:
            check_parameters("", norm, x.shape[-1])
        if self.addcmul and self.numbers:
            raise TypeError(
                f"{self.numbers.split()[0]} is a number; expected a tensor with addcmul"
            )
        if self.addcmul and "scalar" in map(self.form, PARAMETERS):
            raise TypeError("a parameter has no axes; expected it to have some with addcmul")
        if self.out_dtype not in (None, *KERNEL_DTYPES, torch.float64):
            raise TypeError(f"out_dtype is {self.out_dtype}; expected bfloat16, float16 or float32")
        if self.picked() and not self.choices and x.numel():
            raise IndexError("index is out of range: the parameters have no rows")
        if self.as_eager:
            return self._eager_results()
        for name in _BROADCASTING:
            if (tensor := getattr(self, name)) is not None:
                checks.check_float(name, tensor)
                if name not in PARAMETERS or self.form(name) != "picked":
                    checks.check_broadcast(name, tensor, x.shape)
        for name in PARAMETERS:
            if getattr(self, name + "_table") is not None:
                if self.form(name) not in ("broadcast", "picked"):
                    raise ValueError(f"{name}_table is given; expected {name} to have axes as well")
                checks.check_axes(name + "_table", getattr(self, name + "_table"), 1)
        if self.picks is not None:
            self._check_index(self.picks)
        if self.update is not None:
            checks.check_axes("update", self.update, 1)
            if norm := self.update_norm:
                check_parameters("update_norm.", norm, x.shape[-1])
                if self.update.shape[-1] != x.shape[-1]:
                    raise ValueError(
                        f"update has width {self.update.shape[-1]}; expected {x.shape[-1]}"
                    )
        result = Result(x.shape, self.dtype or x.dtype, ("x", "update"))
        modulated = result._replace(dtype=self.out_dtype or result.dtype)
        return [result] * (self.update is not None) + [modulated] * self.modulated

    def _eager_results(self) -> list[Result]:
        """Runs the reference without data, which also raises where the eager code would."""
        without_data = with_tensors(
            self, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        )
        return [
            Result(y.shape, y.dtype, (), None if y.is_contiguous() else y.stride())
            for y in without_data.reference()
        ]

    def _check_index(self, index: Tensor) -> None:
        if index.dtype not in INDEX_DTYPES:
            raise TypeError(f"index has dtype {index.dtype}; expected an integer dtype")
        if index.shape != self.x.shape[:-1]:
            raise ValueError(
                f"index has shape {list(index.shape)}; expected {list(self.x.shape[:-1])}"
            )
        picked = self.picked()
        if not picked:
            raise ValueError("index is given; expected a parameter of shape [N, C] to pick from")
        due = [picked[0][1].shape[0], self.x.shape[-1]]
        for name, rows in picked:
            if rows.shape[0] != due[0] or not checks.broadcasts(rows.shape, due):
                raise ValueError(
                    f"{name} has shape {list(rows.shape)}; expected [N, C] = {due} with index"
                )

    def result_dtype(self) -> torch.dtype | None:
        """What the results are rounded to. None leaves them as promotion made them."""
        return self.dtype or (None if self.as_eager else self.x.dtype)

    def reference(self) -> list[Tensor]:
        y, dtype, results = self.x, self.result_dtype(), []
        if self.update is not None:
            if self.addcmul and self.gate is not None:
                y = _addcmul(y, self.branch(), self.parameter("gate"))
            else:
                y = y + self.combined(self.branch(), torch.mul, "gate")
            y = y.to(dtype) if dtype else y
            y = y if self.as_eager else y.contiguous()
            if self.clip and y.dtype == torch.float16:
                y = y.clip(-FP16_MAX, FP16_MAX)
            results.append(y)
        if self.modulated:
            y = normalise(y, norm) if (norm := self.norm) else y
            if self.addcmul and self.scale is not None and self.shift is not None:
                y = _addcmul(self.parameter("shift"), y, self.parameter("scale"))
            else:
                y = self.combined(self.combined(y, torch.mul, "scale"), torch.add, "shift")
            y = y.to(self.out_dtype or dtype or y.dtype)
            results.append(y.clone() if results and y is results[0] else y)
        return results

    def branch(self) -> Tensor:
        assert self.update is not None
        y = self.update if self.parallel is None else self.update + self.parallel
        return normalise(y, norm) if (norm := self.update_norm) else y

    def promoted(self, dtype: torch.dtype, name: str) -> torch.dtype:
        """What a value of that dtype becomes when it meets the named operand."""
        if self.form(name) in ("broadcast", "picked"):
            for own in (getattr(self, name), getattr(self, name + "_table", None)):
                dtype = dtype if own is None else torch.promote_types(dtype, own.dtype)
        return dtype

    def for_each_row(self, name: str) -> Tensor:
        """A parameter after its index and its table."""
        parameter = getattr(self, name)
        if self.form(name) == "picked" and self.picks is not None:
            parameter = _pick(parameter, self.picks.long())
        if (table := getattr(self, name + "_table")) is not None:
            parameter = parameter + table
        return parameter

    def parameter(self, name: str) -> Tensor:
        parameter = self.for_each_row(name)
        return 1 + parameter if name == "scale" and self.plus_one else parameter

    def combined(self, y: Tensor, combine: Callable[[Tensor, Tensor], Tensor], name: str) -> Tensor:
        form = self.form(name)
        if form is None:
            return y
        parameter = self.parameter(name)
        if form == "number":
            return combine(checks.at_least_float32(y), parameter).to(y.dtype)
        return combine(y, parameter.to(y.dtype) if form == "scalar" else parameter)


def _addcmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """CUDA computes it in fp32 whatever the dtype, and a CPU may not."""
    dtype = torch.promote_types(torch.promote_types(total.dtype, a.dtype), b.dtype)
    return torch.addcmul(*map(checks.at_least_float32, (total, a, b))).to(dtype)


def _pick(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, except that a negative index is an error too."""
    return rows.index_select(0, index.flatten()).view(*index.shape, rows.shape[1])
