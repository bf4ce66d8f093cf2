"""`tril`: a copy of the lower triangle."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops.checks import check_integers
from ditfuse.ops.layout.plan import CARRIERS, Move
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.launch import Integer
from ditfuse.runtime.operator import Operator

_TORCHS_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class TriangleCall(NamedTuple):
    input: Tensor
    diagonal: int

    def labels(self) -> Sequence[str]:
        return ("input",)

    def check(self) -> list[Result]:
        if self.input.dim() < 2:  # The exception type is torch's.
            raise RuntimeError(f"input has shape {list(self.input.shape)}; expected 2 or more axes")
        return [Result(self.input.shape, self.input.dtype, ("input",))]

    def reference(self) -> list[Tensor]:
        x = self.input
        if x.dtype in _TORCHS_DTYPES or x.is_quantized:
            return [torch.tril(*self)]
        # PyTorch has no tril for fp8 and the wide unsigned types, so they move as integers.
        return [torch.tril(x.view(CARRIERS[x.element_size()]), self.diagonal).view(x.dtype)]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        height, width = self.input.shape[-2:]
        move = Move(self.input, None, outs[0], position=self.input.dim() - 2, fixed_columns=True)
        return move.plan((Integer(min(max(self.diagonal, -height), width)),))


TRIL = Operator("tril", TriangleCall)


def tril(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`input` with zeros where column - row > `diagonal`, as `torch.tril`.

    Each output element is written once, and the zeroed part of `input` is not read.
    """
    check_integers(diagonal)
    return TRIL((input, diagonal), (out,))[0]
