"""The backward pass of the head template: one call for q, and one for k."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.head.fields import HeadFields, norm_rows, norm_width
from ditfuse.ops.head.plan import by_head, head_grid, head_tile, norm_parameter, rope_stage
from ditfuse.ops.norm import norm_gradients, normalised_dtype
from ditfuse.ops.reduction import plan_norm
from ditfuse.ops.rope import rotary_width, rotate
from ditfuse.ops.row.backward import gradient_probe
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.gradients import Derivative, Saved, needed, pulled_back
from ditfuse.runtime.launch import Launch
from ditfuse.runtime.operator import Operator


class HeadBackward(NamedTuple):
    """The gradient of `rope(norm(x))`. x is given only if there is a norm."""

    dy: Tensor
    x: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    q_weight: Tensor | None = None
    q_bias: Tensor | None = None
    pairing: str = ""
    rotary_dim: int | None = None
    rounding: str = ""
    q_kind: str = ""
    q_eps: float = 0.0
    q_rounding: str = ""
    q_width: int | None = None
    dtype: torch.dtype | None = None  # That of x.
    for_weight: bool = False  # A second result is the weight's gradient, before its sum.
    like_dy: bool = False  # The norm's gradient has dy's order of axes, which decides its sums'.
    head_major: bool = False

    def labels(self) -> Sequence[str]:
        return "dy", "x", "rope.cos", "rope.sin", "norm.weight", "norm.bias"

    @property
    def forward(self) -> HeadFields:
        own = {name: getattr(self, name) for name in self._fields[2:13]}
        return HeadFields(self.dy if self.x is None else self.x, **own)

    def check(self) -> list[Result]:
        dy, ((_, norm),) = self.dy, self.forward.streams()
        results = [Result(dy.shape, self.dtype or dy.dtype)]
        if self.for_weight and norm:
            keeps_order = self.like_dy and norm_width(dy, norm) == dy.shape[-1]
            strides = torch.empty_like(dy, device="meta").stride() if keeps_order else None
            results.append(Result(dy.shape, norm.weighted_dtype, (), strides))
        return results

    def reference(self) -> list[Tensor]:
        dy, rope, ((x, norm),) = self.dy, self.forward.rope, self.forward.streams()
        dtype = normalised_dtype(self.dtype or dy.dtype, norm)
        if rope:  # A rotation's derivative does not depend on what it turns.
            turned = torch.zeros(dy.shape, dtype=dtype, device=dy.device)
            (dy,) = pulled_back(lambda y: [rotate(y, rope).to(self.dy.dtype)], [turned], [dy])
        if not norm:
            return [dy]
        rows = norm_rows(x, norm)
        dy = (dy if self.like_dy else dy.contiguous()).to(dtype).reshape(rows.shape)
        axes = (1, 2) if self.head_major else (0, 0)
        rows, dy = rows.transpose(*axes), dy.transpose(*axes)
        gradients = norm_gradients(rows, norm, dy, for_weight=self.for_weight)
        return [y.transpose(*axes).view(x.shape) for y in gradients]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        from ditfuse.kernels.head_backward import head_backward_kernel

        dy, ((x, norm),) = self.dy, self.forward.streams()
        (heads, size), width = dy.shape[-2:], norm_width(x, norm)
        planned, (stage, cos, sin) = plan_norm(norm, x, width, dy.device), rope_stage(self.forward)
        doubts = planned.doubts
        if planned.stage:
            doubts += (gradient_probe(planned.stage, dy.numel() // width),)
            if not (stage or planned.stage.tree) and checks.is_misaligned(dy):
                return checks.MISALIGNED_GRADIENT
        tile = head_tile(heads, size, 4 if width > size else dy.itemsize, width > size, True)
        if planned.stage and not planned.stage.tree and tile.warps == 1:
            tile = tile._replace(warps=2)  # PyTorch's own formula keeps more values for each head.
        operands = [
            *map(by_head, (dy, self.x, cos, sin)),
            *(norm_parameter(parameter, size) for parameter in (self.q_weight, self.q_bias)),
            *map(by_head, [*outs, None][:2]),
        ]
        programs, grid = head_grid(dy, heads, tile)
        arguments = (*grid, planned.numbers, planned.stage, stage, heads, size, *tile[:4])
        launch = Launch(head_backward_kernel, programs, tile.warps, operands, arguments)
        return Plan(launch, doubts)


HEAD_BACKWARD = Operator("head_backward", HeadBackward, results=2)


class _Stream:
    """The derivative for q or for k."""

    def __init__(self, call: HeadFields, name: str) -> None:
        (x, norm), rope = call.streams()["qk".index(name)], call.rope
        for_weight = needed(getattr(call, weight := f"{name}_weight"))
        self.terms, self.is_constant = (name, weight), not (for_weight or needed(x))
        self.saved = (name if norm else None, "cos", "sin", weight, f"{name}_bias")
        self._is_idle, self._across = not (norm or rope), norm_width(x, norm) > x.shape[-1]
        # Other rotations, and PyTorch's own norms, make a gradient contiguous.
        whole = not rope or rope.cos.shape[-1] == rotary_width(rope, x) == x.shape[-1]
        self._like_dy = whole and (not norm or norm.by_mean)
        self._options = (
            *(call.pairing, call.rotary_dim, call.rounding),
            *(getattr(call, f"{name}_{field}") for field in ("kind", "eps", "rounding", "width")),
            *(x.dtype, for_weight, self._like_dy, call.head_major and self._like_dy),
        )

    def __call__(self, saved: Saved, dy: Tensor) -> dict[str, Tensor]:
        if self._is_idle:
            return {self.terms[0]: dy}
        call = HeadBackward(dy, *map(saved.get, self.saved), *self._options)  # type: ignore[arg-type]
        is_usual = dy.stride(-1) == 1 or not self._like_dy
        dx, *products = HEAD_BACKWARD.in_backward(call, is_usual)
        return dict(
            zip(self.terms, [dx, *(y.flatten(-2) if self._across else y for y in products)])
        )


def derivative(call: HeadFields) -> Derivative:
    streams = [_Stream(call, name) for name in "qk"[: len(call.streams())]]
    live = [stream for stream in streams if not stream.is_constant]
    return Derivative(
        [term for stream in live for term in stream.terms],
        [key for stream in live for key in stream.saved],
        functools.partial(_backward, streams),
        [place for place, stream in enumerate(streams) if stream.is_constant],
    )


def _backward(streams: list[_Stream], saved: Saved, *gradients: Tensor | None) -> dict[str, Tensor]:
    terms: dict[str, Tensor] = {}
    for stream, dy in zip(streams, gradients):
        if dy is not None:
            terms |= stream(saved, dy)
    return terms
