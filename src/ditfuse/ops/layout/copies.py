"""Copies between layouts: `strided_copy`, `tokens_to_heads` and `heads_to_tokens`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops.checks import check_axes, check_broadcast, check_tensor
from ditfuse.ops.layout.plan import Move
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.validation import check_out


class CopyCall(NamedTuple):
    src: Tensor
    to: str = ""  # Which axis goes first, "heads" or "tokens". A plain copy has neither.
    heads: int = 0

    def labels(self) -> Sequence[str]:
        return ("x" if self.to else "src",)

    def _view(self) -> Tensor:
        """The source in the order of the output."""
        x = self.src
        if self.to == "heads":
            check_axes("x", x, 2)
            if self.heads < 1 or x.shape[-1] % self.heads:
                raise ValueError(
                    f"heads is {self.heads}; expected a divisor of x's width {x.shape[-1]}"
                )
            x = x.view(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        if self.to:
            check_axes("x", x, 3)
            x = x.transpose(-3, -2)
        return x

    def check(self) -> list[Result]:
        shape = self._view().shape
        merged = (*shape[:-2], shape[-2] * shape[-1]) if self.to == "tokens" else shape
        return [Result(merged, self.src.dtype, ("src",))]

    def reference(self) -> list[Tensor]:
        if not self.to:
            return [self.src]
        y = self._view().clone(memory_format=torch.contiguous_format)
        return [y.flatten(-2) if self.to == "tokens" else y]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        source = self._view()
        return Move(source, None, outs[0].view(source.shape)).plan()


STRIDED_COPY = Operator("strided_copy", CopyCall)
RELAYOUT = Operator("relayout", CopyCall)


def strided_copy(src: Tensor, out: Tensor) -> Tensor:
    """`out[...] = src`, for any strides. `src` broadcasts to `out` and has its dtype."""
    if type(src) is not Tensor or type(out) is not Tensor:
        check_tensor("src", src)
        check_tensor("out", out)
    if src.shape != out.shape:
        check_broadcast("src", src, out.shape)
        src = src.expand(out.shape)
    if torch.compiler.is_compiling():  # The compiler can fuse a copy that it sees.
        check_out("out", out, Result(src.shape, src.dtype))
        return out.copy_(src)
    return STRIDED_COPY((src, "", 0), (out,))[0]


def tokens_to_heads(x: Tensor, heads: int, *, out: Tensor | None = None) -> Tensor:
    """Copies `[..., S, H * d]` to `[..., H, S, d]`. `x` may be a column slice of a projection."""
    return RELAYOUT((x, "heads", heads), (out,))[0]


def heads_to_tokens(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Copies `[..., H, S, d]` to `[..., S, H * d]`."""
    return RELAYOUT((x, "tokens", 0), (out,))[0]
