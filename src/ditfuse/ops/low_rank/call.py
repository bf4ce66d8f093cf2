"""Adds LoRA adapters' up-projections to a linear's result, in one pass and with peft's roundings.

The library picks the order of a matrix product by its shape, so each shape is compared first.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.low_rank.backward import linear_gradients, scaled_gradient
from ditfuse.ops.low_rank.products import (
    FEWEST_ROWS,
    MOST_RANKS,
    agrees_on_noise,
    padded,
    pointers,
    stand_in_sizes,
)
from ditfuse.ops.row.call import GATED_RESIDUAL, RowCall, row_fields
from ditfuse.runtime import choice, settings
from ditfuse.runtime.call import Outs, Plan, Probe, Result, Shape
from ditfuse.runtime.evidence import rounds
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.gradients import NEEDED, Derivative, Saved, needed
from ditfuse.runtime.launch import (
    Integer,
    Launch,
    Pointer,
    ceil_div,
    divisor,
    vectored,
)
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.validation import check_out


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    in_strips: bool


SINGLE_TILES = Tiling(64, 128, 8, in_strips=False)
STRIPS = Tiling(64, 64, 4, in_strips=True)
"""For several adapters, whose products take too long for other programs' loads to hide them."""
MOST_RANKS_IN_STRIPS = 128
_FEWEST_STRIPS = _LONGEST_STRIP = 8


class LowRankCall(NamedTuple):
    """`[x + [[down @ up.T] · scaling]]` for each adapter in turn. They lie side by side."""

    x: Tensor
    down: Tensor
    up: Tensor
    ranks: tuple[int, ...]
    scalings: tuple[float, ...]
    factors: Tensor | None = None  # The scalings in fp32 memory, which a CUDA graph reads anew.
    rounds_factors: bool = False  # They are rounded to x's dtype, as tensors are and numbers not.

    @staticmethod
    def settings() -> Hashable:
        return settings.products()

    def labels(self) -> Sequence[str]:
        return "x", "down", "up", "factors"

    def check(self) -> list[Result]:
        x, ranks = self.x, sum(self.ranks)
        checks.check_axes("x", x, 2)
        checks.check_float("x", x)
        if not len(self.ranks) == len(self.scalings) > 0:
            raise ValueError(f"scalings is {self.scalings}; expected one for each of {self.ranks}")
        check_out("down", self.down, Result((*x.shape[:-1], ranks), x.dtype))
        check_out("up", self.up, Result((x.shape[-1], ranks), x.dtype))
        if self.factors is not None:
            check_out("factors", self.factors, Result((len(self.ranks),), torch.float32))
        return [Result(x.shape, x.dtype, ("x",))]

    @property
    def tiling(self) -> Tiling:
        fits = sum(map(padded, self.ranks)) <= MOST_RANKS_IN_STRIPS
        return STRIPS if len(self.ranks) > 1 and fits else SINGLE_TILES

    def products(self) -> Iterator[Tensor]:
        for down, up in zip(self.down.split(self.ranks, -1), self.up.split(self.ranks, -1)):
            yield F.linear(down.contiguous(), up.contiguous())

    def steps(self) -> Iterator[dict[str, Any]]:
        """For each adapter, the operands of a gated residual."""
        scalings: Any = self.scalings if self.factors is None else self.factors.unbind()
        numbers = "gate" * (self.factors is not None and not self.rounds_factors)
        for product, scaling in zip(self.products(), scalings):
            yield {"update": product, "gate": scaling, "numbers": numbers, "modulated": False}

    def reference(self) -> list[Tensor]:
        y = self.x
        for step in self.steps():
            (y,) = RowCall(*row_fields(y, **step)).reference()
        return [y]

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        x = self.x
        rows, columns = x.numel() // x.shape[-1], x.shape[-1]
        dense = all(tensor.is_contiguous() for tensor in (*self[:3], *outs))
        fits = FEWEST_ROWS <= rows < 2**30 and sum(map(padded, self.ranks)) <= MOST_RANKS
        if not (dense and fits and rounds(x.numel()) and x.element_size() == 2):
            return Plan(None, in_parts=_products_first)
        question = x.dtype, self.tiling
        probes = [
            Probe(f"product of rank {rank}", has_pytorch_product, (rows, columns, rank, *question))
            for rank in set(self.ranks)
        ]
        return Plan(
            _launch(self, outs[0], self.tiling), probes, _products_first, resizings=_resizings
        )

    def derivative(self, results: Sequence[Result]) -> Derivative | str:
        if (
            len(self.ranks) > 1
            or self.factors is not None
            or not (self.down.is_contiguous() and self.up.is_contiguous())
        ):
            return NEEDED
        saved = ["up"] * needed(self.down) + ["down"] * needed(self.up)
        return Derivative(
            ("x", "down", "up"), saved, functools.partial(_backward, self.scalings[0])
        )


def _backward(scaling: float, saved: Saved, dy: Tensor | None) -> dict[str, Tensor | None]:
    if dy is None or not saved:
        return {"x": dy}
    down, up = linear_gradients(scaled_gradient(dy, scaling), saved.get("down"), saved.get("up"))
    return {"x": dy, "down": down, "up": up}


def _launch(call: LowRankCall, out: Tensor, tiling: Tiling) -> Launch:
    from ditfuse.kernels.low_rank import low_rank_kernel

    rows, columns = out.numel() // out.shape[-1], out.shape[-1]
    across, tiles = ceil_div(columns, tiling.columns), ceil_div(rows, tiling.rows)
    steps = min(ceil_div(tiles, _FEWEST_STRIPS), _LONGEST_STRIP) if tiling.in_strips else 1
    operands = pointers(*call[:3], out)
    factors = (
        None
        if call.factors is None
        else (Pointer(torch.float32, False), (Integer(call.factors.stride(0)),))
    )
    operands.insert(3, factors)
    bounds = tuple(vectored(bound, 8, 32) for bound in accumulate(call.ranks, initial=0))
    sizes = Integer(rows, 32), vectored(columns, 8, 32), divisor(across, 32)
    arguments = (
        *sizes,
        Integer(steps, 32) if tiling.in_strips else 1,  # A constant leaves no loop.
        bounds,
        tuple(map(float, call.scalings)),
        tuple(map(padded, call.ranks)),
        call.rounds_factors,
        *tiling[:2],
    )
    programs = ceil_div(tiles, steps) * across
    return Launch(low_rank_kernel, programs, tiling.warps, operands, arguments)


def _resizings(call: LowRankCall, elements: int) -> Iterator[list[Shape | None]]:
    (rows, columns), ranks = stand_in_sizes(call.x, elements), sum(call.ranks)
    ones = [1] * (call.x.dim() - 2)
    yield [
        (*ones, rows, columns),
        (*ones, rows, ranks),
        (columns, ranks),
        None if call.factors is None else call.factors.shape,
    ]


@experiment(settings.products)
def has_pytorch_product(
    device: torch.device, rows: int, columns: int, rank: int, dtype: torch.dtype, tiling: Tiling
) -> bool:
    def both(down: Tensor, up: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        launch = _launch(LowRankCall(y, down, up, (rank,), (1.0,)), y, tiling)
        choice.bind(launch, device)([tensor.data_ptr() for tensor in (y, down, up, y)])
        return y, F.linear(down, up)

    return agrees_on_noise(both, device, rows, columns, rank, dtype)


def _products_first(call: LowRankCall, outs: Outs) -> list[Tensor]:
    """PyTorch does each product, and a kernel scales and adds it."""
    y, out = call.x, outs[0]
    for step in call.steps():
        y = out = GATED_RESIDUAL(row_fields(y, **step), (out,))[0]
    return [y]


LOW_RANK = Operator("low_rank", LowRankCall)
