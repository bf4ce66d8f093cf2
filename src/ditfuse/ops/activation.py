"""Activations, plain and gated. In the formulas, `[z]` is z rounded to the input's dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.runtime import selfcheck
from ditfuse.runtime.call import Plan, Probe, Result
from ditfuse.runtime.launch import (
    Launch,
    Rows,
    broadcast_strides,
    operand,
    streaming_tile,
    vectored,
)
from ditfuse.runtime.operator import Operator

_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}


class ActivationCall(NamedTuple):
    gate: Tensor
    up: Tensor | None
    function: str
    # `gate` holds both. Splitting it takes as long as a launch, so that waits.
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
        checks.check_float(self.labels()[0], gate)
        if up is not None:
            if up.dtype != gate.dtype:
                raise TypeError(f"up has dtype {up.dtype}; expected {gate.dtype}, like gate")
            checks.check_broadcast("up", up, gate.shape)
        return [Result(gate.shape, gate.dtype, ("x", "gate", "up"))]

    def reference(self) -> list[Tensor]:
        gate, up, *_ = self.unpacked()
        if self.function == "silu":
            y = F.silu(gate)
        else:
            y = F.gelu(gate, approximate="tanh" if self.function == "gelu_tanh" else "none")
        return [y if up is None else y * up]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.activation import activation_kernel

        if reason := checks.float64_reason(self):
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
        arguments = (rows.extent(tile), second_half, self.function, *tile[:3])
        launch = Launch(activation_kernel, rows.programs(tile), tile.warps, operands, arguments)
        probe = (self.function, gate.dtype, self.up is not None, self.packed)
        return Plan(launch, [Probe(self.function, activates_as_pytorch, probe)])


def activates_as_pytorch(
    device: torch.device, function: str, dtype: torch.dtype, split: bool, packed: bool
) -> bool:
    """Tries every 16-bit value, in a shape that needs no other kernel than a model's MLP."""
    if dtype == torch.float32:
        x = selfcheck.sample(64, 1024, dtype, device)
    else:
        patterns = torch.arange(-(2**15), 2**15, device="cpu").to(torch.int16)
        x = patterns.view(dtype).view(64, 1024).to(device)
    up = torch.ones_like(x)
    gate = torch.cat([x, up], 1) if packed else x
    return selfcheck.kernel_matches(ActivationCall(gate, up if split else None, function, packed))


SWIGLU = Operator("swiglu", ActivationCall)
GEGLU = Operator("geglu", ActivationCall)
GELU = Operator("gelu", ActivationCall)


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


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """`x·Φ(x)`, or its tanh approximation with `approximate="tanh"`; in fp32, rounded once."""
    return GELU((x, None, _gelu_function(approximate), False), (out,))[0]


def _gelu_function(approximate: str) -> str:
    checks.check_choice("approximate", approximate, ("none", "tanh"))
    return _GELUS[approximate]
