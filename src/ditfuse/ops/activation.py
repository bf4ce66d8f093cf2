"""Activations, plain and gated. In the formulas, `[z]` is z rounded to the input's dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.ops import checks, orders
from ditfuse.runtime.call import Outs, Plan, Result
from ditfuse.runtime.gradients import NEEDED, Derivative, InParts, Saved, pulled_back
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
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
"""Each name that the kernel knows, with its reference."""
_DIFFERENTIABLE = ("silu", "sigmoid", "gelu_erf", "gelu_tanh")
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}


class ActivationCall(NamedTuple):
    gate: Tensor
    up: Tensor | None
    function: str
    # `gate` holds both halves. The kernel splits it, because two views cost as much as a launch.
    packed: bool = False
    up_first: bool = False  # The gate is the second half.
    before: Tensor | None = None  # The result starts with its columns.

    def labels(self) -> Sequence[str]:
        return ("gate" if self.packed or self.up is not None else "x", "up", "before")

    def unpacked(self) -> "ActivationCall":
        if not self.packed:
            return self
        checks.check_axes("gate", self.gate, 1)
        width = self.gate.shape[-1]
        if width % 2:
            raise ValueError(f"gate has width {width}; expected an even width without up")
        halves = self.gate[..., : width // 2], self.gate[..., width // 2 :]
        gate, up = halves[::-1] if self.up_first else halves
        return ActivationCall(gate, up, self.function, before=self.before)

    def check(self) -> list[Result]:
        gate, up, *_ = self.unpacked()
        checks.check_choice("function", self.function, tuple(ACTIVATIONS))
        checks.check_float(self.labels()[0], gate)
        if up is not None:
            if up.dtype != gate.dtype:
                raise TypeError(f"up has dtype {up.dtype}; expected {gate.dtype}, like gate")
            checks.check_broadcast("up", up, gate.shape)
        least = torch.float32 if self.function == "gelu_in_wide_steps" else gate.dtype
        dtype, before = torch.promote_types(gate.dtype, least), self.before
        if before is None:
            return [Result(gate.shape, dtype, ("x", "gate", "up"))]
        checks.check_axes("before", before, 1)
        if (before.dtype, before.dim(), before.shape[:-1]) != (dtype, gate.dim(), gate.shape[:-1]):
            raise ValueError(
                f"before is {before.dtype} {list(before.shape)}; expected {dtype} rows like gate's"
            )
        return [Result((*gate.shape[:-1], before.shape[-1] + gate.shape[-1]), dtype)]

    def reference(self) -> list[Tensor]:
        gate, up, *_ = self.unpacked()
        y = ACTIVATIONS[self.function](gate)
        y = y if up is None else y * up
        return [y if self.before is None else torch.cat([self.before, y], -1)]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        if self.before is not None and 2 * self.before.shape[-1] > outs[0].shape[-1]:
            return Plan(None, in_parts=_in_turn)
        return checks.dtype_reason(self) or _plan(self, None, outs)

    def derivative(self, results: Sequence[Result]) -> Derivative | InParts | str:
        if self.before is not None or (self.packed and self.up_first):
            return InParts(_in_turn)
        is_broadcast = self.up is not None and self.up.shape != self.gate.shape
        if is_broadcast or self.function not in _DIFFERENTIABLE:
            return NEEDED
        backward = functools.partial(_backward, self.function, self.packed)
        return checks.dtype_reason(self) or Derivative(("gate", "up"), ("gate", "up"), backward)


def _in_turn(call: ActivationCall, outs: Outs) -> list[Tensor]:
    """PyTorch splits and joins, and so makes the gradients of that."""
    gate, up, function, packed, up_first, before = call
    if packed and up_first:
        up, gate = gate.chunk(2, -1)
    operator = SWIGLU if function == "silu" else GEGLU if packed else GELU
    (y,) = operator((gate, up, function, packed and not up_first, False, None), (None,))
    y = y if before is None else torch.cat([before, y], -1)
    return [y if outs[0] is None else outs[0].copy_(y)]


class ActivationBackward(NamedTuple):
    """The gradients of gate and of up, or one for both if they are packed."""

    gate: Tensor
    up: Tensor | None
    dy: Tensor
    function: str
    packed: bool = False

    def labels(self) -> Sequence[str]:
        return "gate", "up", "dy"

    def check(self) -> list[Result]:
        gate = ActivationCall(self.gate, self.up, self.function, self.packed).unpacked().gate
        checks.check_broadcast("dy", self.dy, gate.shape)
        return [Result(self.gate.shape, self.gate.dtype)] * (1 + (self.up is not None))

    def reference(self) -> list[Tensor]:
        def forward(gate: Tensor, up: Tensor | None = None) -> list[Tensor]:
            return ActivationCall(gate, up, self.function, self.packed).reference()

        return pulled_back(forward, [x for x in self[:2] if x is not None], [self.dy])

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        return _plan(ActivationCall(self.gate, self.up, self.function, self.packed), self.dy, outs)


def _plan(call: ActivationCall, dy: Tensor | None, outs: Sequence[Tensor]) -> Plan:
    from ditfuse.kernels.activation import activation_kernel

    gate = call.unpacked().gate
    shape, tensors = gate.shape or (1,), (gate, call.up, call.before, dy, *[*outs, None][:2])
    strides = [None if t is None else broadcast_strides(t, len(shape)) for t in tensors]
    rows = Rows(shape, [s for s in strides if s])
    tile = streaming_tile(rows.width, gate.element_size())
    if dy is not None:  # It holds more values for each element.
        tile = tile._replace(warps=4 if call.packed or call.up is not None else max(tile.warps, 2))
    operands = [
        operand(t, rows.strides(s)) if t is not None and s else None
        for t, s in zip(tensors, strides)
    ]
    second_half = vectored(rows.width * gate.stride(-1), tile.vector) if call.packed else None
    erf = orders.erf(gate.device) if call.function == "gelu_erf" else None
    lead = None if call.before is None else vectored(call.before.shape[-1], tile.vector, 32)
    options = call.packed and call.up_first, call.function, erf
    arguments = (rows.extent(tile), second_half, lead, *options, *tile[:3])
    launch = Launch(activation_kernel, rows.programs(tile), tile.warps, operands, arguments)
    return Plan(launch, elementwise=True)


def _backward(function: str, packed: bool, saved: Saved, dy: Tensor | None) -> dict[str, Tensor]:
    if dy is None:
        return {}
    call = ActivationBackward(saved["gate"], saved.get("up"), dy, function, packed)
    is_usual = checks.in_order(dy) and (dy.is_contiguous() or checks.in_order(call.gate))
    return dict(zip(("gate", "up"), ACTIVATION_BACKWARD.in_backward(call, is_usual)))


ACTIVATION_BACKWARD = Operator("activation_backward", ActivationBackward, results=2)
SWIGLU = Operator("swiglu", ActivationCall)
GEGLU = Operator("geglu", ActivationCall)
GELU = Operator("gelu", ActivationCall)
GLU = Operator("glu", ActivationCall)
SILU = Operator("silu", ActivationCall)


def swiglu(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, rounded as `[[silu(gate)]·up]`.

    With `up=None`, the first half of gate's last axis is the gate and the second is `up`.
    """
    return SWIGLU((gate, up, "silu", up is None, False, None), (out,))[0]


def geglu(
    gate: Tensor, up: Tensor | None = None, *, approximate: str = "none", out: Tensor | None = None
) -> Tensor:
    """`gelu(gate) * up`, rounded as `[[gelu(gate)]·up]`. The halves are as in `swiglu`."""
    return GEGLU((gate, up, gelu_function(approximate), up is None, False, None), (out,))[0]


def glu(gate: Tensor, up: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`sigmoid(gate) * up`, rounded as `[[sigmoid(gate)]·up]`. The halves are as in `swiglu`."""
    return GLU((gate, up, "sigmoid", up is None, False, None), (out,))[0]


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """`x·Φ(x)`, or its tanh approximation with `approximate="tanh"`; in fp32, rounded once."""
    return GELU((x, None, gelu_function(approximate), False, False, None), (out,))[0]


def silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x / (1 + exp(-x))`; in fp32, rounded once."""
    return SILU((x, None, "silu", False, False, None), (out,))[0]


def gelu_function(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        checks.check_choice("approximate", approximate, ("none", "tanh"))
    return _GELUS[approximate]
