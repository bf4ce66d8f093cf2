"""The gradients of a linear and its adapter, by the very products that autograd takes."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.low_rank.products import (
    ALIGNMENT,
    FEWEST_ROWS,
    MOST_RANKS,
    agrees_on_noise,
    padded,
    pointers,
    stand_in_sizes,
)
from ditfuse.runtime import choice, settings
from ditfuse.runtime.call import Outs, Plan, Probe, Result, Shape
from ditfuse.runtime.evidence import rounds
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.launch import Integer, Launch, ceil_div, divisor, vectored
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.overlap import is_plain
from ditfuse.runtime.validation import check_out

TILE_ROWS, TILE_COLUMNS, WARPS = 32, 64, 2
STEPS = 2
"""A program takes so many tiles below one another, which share their part of `down`."""


def product(dy: Tensor, operand: Tensor) -> Tensor:
    """An autocast around the backward pass may give it another dtype, which autograd undoes."""
    y = dy.mm(operand)
    return y if y.dtype is dy.dtype else y.to(dy.dtype)


def linear_gradients(
    dy: Tensor, x: Tensor | None, weight: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and of the weight in `F.linear`. Each needs the other operand."""
    rows = dy.flatten(0, -2)
    dx = None if weight is None else product(rows, weight).view(*dy.shape[:-1], -1)
    return dx, None if x is None else product(rows.t(), x.flatten(0, -2))


def scaled_gradient(dy: Tensor, scaling: float) -> Tensor:
    """`dy * scaling`, or dy itself where a product cannot tell the two apart."""
    is_as_scaled = scaling == 1 and dy.is_contiguous() and is_plain(dy)
    return dy if is_as_scaled and not dy.data_ptr() % ALIGNMENT else dy * scaling


class LowRankBackward(NamedTuple):
    """`[[earlier + [dlow @ down]] + dbase]`: x's gradient so far, then its adapter's and base's."""

    dbase: Tensor
    dlow: Tensor
    down: Tensor
    earlier: Tensor | None = None
    dtype: torch.dtype | None = None  # That of x, in which its terms add up.

    @staticmethod
    def settings() -> Hashable:
        return settings.products()

    def labels(self) -> Sequence[str]:
        return self._fields[:4]

    def check(self) -> list[Result]:
        checks.check_float("dbase", self.dbase)
        (rows, columns), rank, own = self.dbase.shape, self.down.shape[0], self.dbase.dtype
        result = Result(self.dbase.shape, self.dtype or own)
        check_out("dlow", self.dlow, Result((rows, rank), own))
        check_out("down", self.down, Result((rank, columns), own))
        if self.earlier is not None:
            check_out("earlier", self.earlier, result)
        return [result]

    def reference(self) -> list[Tensor]:
        dtype = self.dtype or self.dbase.dtype
        dx = product(self.dlow, self.down).to(dtype)
        return [(dx if self.earlier is None else self.earlier + dx) + self.dbase.to(dtype)]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        (rows, columns), rank, dtype = self.dbase.shape, self.down.shape[0], self.dbase.dtype
        dense = all(own is None or own.is_contiguous() for own in (*self[:4], *outs))
        fits = FEWEST_ROWS <= rows < 2**30 and rank <= MOST_RANKS and dtype.itemsize == 2
        if not (dense and fits and rounds(rows * columns)):
            return Plan(None, in_parts=_as_autograd)
        question = rows, columns, rank, dtype
        probe = Probe(f"transposed product of rank {rank}", has_pytorch_product, question)
        return Plan(_launch(self, outs[0]), [probe], resizings=_resizings)


LOW_RANK_BACKWARD = Operator("low_rank_backward", LowRankBackward)


def _as_autograd(call: LowRankBackward, outs: Outs) -> list[Tensor]:
    return call.reference()


def _launch(call: LowRankBackward, out: Tensor) -> Launch:
    from ditfuse.kernels.low_rank import low_rank_backward_kernel

    (rows, columns), rank = out.shape, call.down.shape[0]
    across = ceil_div(columns, TILE_COLUMNS)
    sizes = Integer(rows, 32), vectored(columns, 8, 32), vectored(rank, 8, 32), divisor(across, 32)
    arguments = *sizes, Integer(STEPS, 32), padded(rank), TILE_ROWS, TILE_COLUMNS
    programs = ceil_div(rows, STEPS * TILE_ROWS) * across
    return Launch(low_rank_backward_kernel, programs, WARPS, pointers(*call[:4], out), arguments)


def _resizings(call: LowRankBackward, elements: int) -> Iterator[list[Shape | None]]:
    (rows, columns), rank = stand_in_sizes(call.dbase, elements), call.down.shape[0]
    earlier = None if call.earlier is None else (rows, columns)
    yield [(rows, columns), (rows, rank), (rank, columns), earlier]


@experiment(settings.products)
def has_pytorch_product(
    device: torch.device, rows: int, columns: int, rank: int, dtype: torch.dtype
) -> bool:
    def both(dlow: Tensor, transposed: Tensor, dx: Tensor) -> tuple[Tensor, Tensor]:
        call = LowRankBackward(dx, dlow, transposed.new_empty(rank, columns).copy_(transposed.t()))
        choice.bind(_launch(call, dx), device)([own.data_ptr() for own in (*call[:3], dx)])
        return dx, dlow.mm(call.down)

    return agrees_on_noise(both, device, rows, columns, rank, dtype)
