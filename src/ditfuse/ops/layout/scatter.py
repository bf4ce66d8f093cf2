"""`slice_scatter`: a copy with one slice replaced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops.checks import check_integers, check_tensor
from ditfuse.ops.layout.plan import Move
from ditfuse.runtime.call import Plan, Result
from ditfuse.runtime.launch import Integer, column_stride, vectored
from ditfuse.runtime.operator import Operator


class ScatterCall(NamedTuple):
    input: Tensor
    src: Tensor
    dim: int
    start: int | None
    end: int | None
    step: int

    def labels(self) -> Sequence[str]:
        return ("input", "src")

    def check(self) -> list[Result]:
        """Raises the exception types that `torch.slice_scatter` raises."""
        rank = self.input.dim()
        if not -rank <= self.dim < rank:
            raise IndexError(f"dim is {self.dim}; expected an axis of input, which has {rank}")
        if self.step <= 0:
            raise RuntimeError(f"step is {self.step}; expected a positive step")
        due = self._slice().shape
        if self.src.shape != due:
            raise RuntimeError(
                f"src has shape {list(self.src.shape)}; expected the slice's {list(due)}"
            )
        return [Result(self.input.shape, self.input.dtype, ("input",))]

    def _slice(self) -> Tensor:
        # Any larger step also takes one element, but would overflow inside PyTorch.
        step = min(self.step, 2**41)
        return torch.ops.aten.slice(self.input, self.dim, self.start, self.end, step)

    def reference(self) -> list[Tensor]:
        return [torch.slice_scatter(*self)]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        axis = self.dim % self.input.dim()
        taken = range(self.input.shape[axis])[self.start : self.end : self.step]
        move = Move(self.input, self.src, outs[0], position=axis)
        step = taken.step if len(taken) > 1 else 1
        length = (len(taken) - 1) * step + 1 if taken else 0
        bounds = (
            vectored(taken.start, move.tile.vector if move.along_columns else 1),
            vectored(length, move.tile.vector if move.along_columns else 1),
            None if step == 1 else Integer(step),
            column_stride(move.src_step)
            if move.along_columns
            else vectored(move.src_step, move.tile.vector),
        )
        return move.plan(bounds)


SLICE_SCATTER = Operator("slice_scatter", ScatterCall)


def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src` in place of `start:end:step` along `dim`, as `torch.slice_scatter`.

    Each output element is written once, and the replaced part of `input` is not read.
    """
    check_tensor("input", input)
    check_tensor("src", src)
    check_integers(dim, 0 if start is None else start, 0 if end is None else end, step)
    if src.dtype != input.dtype:
        src = src.to(input.dtype)
    return SLICE_SCATTER((input, src, dim, start, end, step), (out,))[0]
