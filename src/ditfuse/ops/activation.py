"""Activations, plain and gated. In the formulas, `[z]` is z rounded to the input's dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.ops import checks, orders
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.launch import (
    Launch,
    Rows,
    broadcast_strides,
    operand,
    streaming_tile,
    vectored,
)
from ditfuse.runtime.operator import Operator


def _gelu_in_steps(x: Tensor, wide: bool = False) -> Tensor:
    """The tanh approximation as transformers spells it out, which rounds after each step.

    Under autocast, the power and all that follows from it are `wide`.
    """
    cube = (checks.at_least_float32(x) if wide else x).pow(3.0)
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * cube)))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "gelu_erf": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu_in_steps": _gelu_in_steps,
    "gelu_in_wide_steps": functools.partial(_gelu_in_steps, wide=True),
}
"""Each name that the kernel knows, with its reference."""
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}


class ActivationCall(NamedTuple):
    gate: Tensor
    up: Tensor | None
    function: str
    # `gate` holds both halves. The kernel splits it, because two views cost as much as a launch.
    packed: bool = False

    def labels(self) -> Sequence[str]:
        return ("gate" if self.packed or self.up is not None else "x", "up")

    def unpacked(self) -> "ActivationCall":
        if not self.packed:
            return self
        checks.check_axes("gate", self.gate, 1)
        width = self.gate.shape[-1]
        if width % 2:
            raise ValueError(f"gate has width {width}; expected an even width without up")
        return ActivationCall(
            self.gate[..., : width // 2], self.gate[..., width // 2 :], self.function
        )

    def check(self) -> list[Result]:
        gate, up, *_ = self.unpacked()
        checks.check_choice("function", self.function, tuple(ACTIVATIONS))
        checks.check_float(self.labels()[0], gate)
        if up is not None:
            if up.dtype != gate.dtype:
                raise TypeError(f"up has dtype {up.dtype}; expected {gate.dtype}, like gate")
            checks.check_broadcast("up", up, gate.shape)
        least = torch.float32 if self.function == "gelu_in_wide_steps" else gate.dtype
        return [Result(gate.shape, torch.promote_types(gate.dtype, least), ("x", "gate", "up"))]

    def reference(self) -> list[Tensor]:
        gate, up, *_ = self.unpacked()
        y = ACTIVATIONS[self.function](gate)
        return [y if up is None else y * up]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.activation import activation_kernel

        if reason := checks.dtype_reason(self):
            return reason
        gate = self.unpacked().gate
        shape, tensors = gate.shape or (1,), (gate, self.up, outs[0])
        strides = [None if t is None else broadcast_strides(t, len(shape)) for t in tensors]
        rows = Rows(shape, [s for s in strides if s])
        tile = streaming_tile(rows.width, gate.element_size())
        operands = [
            operand(t, rows.strides(s)) if t is not None and s else None
            for t, s in zip(tensors, strides)
        ]
        second_half = vectored(rows.width * gate.stride(-1), tile.vector) if self.packed else None
        erf = orders.erf(gate.device) if self.function == "gelu_erf" else None
        arguments = (rows.extent(tile), second_half, self.function, erf, *tile[:3])
        launch = Launch(activation_kernel, rows.programs(tile), tile.warps, operands, arguments)
        return Plan(launch, elementwise=True)


SWIGLU = Operator("swiglu", ActivationCall)
GEGLU = Operator("geglu", ActivationCall)
GELU = Operator("gelu", ActivationCall)
GLU = Operator("glu", ActivationCall)
SILU = Operator("silu", ActivationCall)


def swiglu(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, rounded as `[[silu(gate)]·up]`.

    With `up=None`, the first half of gate's last axis is the gate and the second is `up`.
    """
    return SWIGLU((gate, up, "silu", up is None), (out,))[0]


def geglu(
    gate: Tensor, up: Tensor | None = None, *, approximate: str = "none", out: Tensor | None = None
) -> Tensor:
    """`gelu(gate) * up`, rounded as `[[gelu(gate)]·up]`. The halves are as in `swiglu`."""
    return GEGLU((gate, up, _gelu_function(approximate), up is None), (out,))[0]


def glu(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`sigmoid(gate) * up`, rounded as `[[sigmoid(gate)]·up]`. The halves are as in `swiglu`."""
    return GLU((gate, up, "sigmoid", up is None), (out,))[0]


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """`x·Φ(x)`, or its tanh approximation with `approximate="tanh"`; in fp32, rounded once."""
    return GELU((x, None, _gelu_function(approximate), False), (out,))[0]


def silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x / (1 + exp(-x))`; in fp32, rounded once."""
    return SILU((x, None, "silu", False), (out,))[0]


def _gelu_function(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        checks.check_choice("approximate", approximate, ("none", "tanh"))
    return _GELUS[approximate]
