"""Plans a launch of the layout template."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.runtime.call import Plan
from ditfuse.runtime.launch import (
    Integer,
    Launch,
    Rows,
    Tile,
    broadcast_strides,
    operand,
    streaming_tile,
)

CARRIERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_NARROW = 64  # A shorter last axis is merged with the one before it, where strides allow.


class Move:
    """The geometry of a launch. `position` is the axis along which elements are selected."""

    def __init__(
        self,
        x: Tensor,
        src: Tensor | None,
        out: Tensor,
        position: int | None = None,
        fixed_columns: bool = False,
    ) -> None:
        self._tensors = (x, src, out)
        self._carrier = CARRIERS[x.element_size()]
        self._selects = position is not None
        parts = x.element_size() // self._carrier.itemsize
        rank = max(x.dim(), 1)
        of_x, of_src, of_out = (
            [stride * parts for stride in broadcast_strides(x if t is None else t, rank)]
            for t in self._tensors
        )
        src_step = 0 if position is None else of_src[position]

        # Each axis as (size, its strides in x, src, out and the position).
        axes = list(
            zip(x.shape or (1,), of_x, of_src, of_out, (int(a == position) for a in range(rank)))
        )
        if not fixed_columns:
            axes.sort(key=lambda axis: (axis[0] > 1, -axis[3]))
            while len(axes) > 1 and axes[-1][0] < _NARROW and _continues(axes[-2], axes[-1]):
                inner, outer = axes.pop(), axes.pop()
                axes.append((outer[0] * inner[0], *inner[1:]))
        if parts > 1:  # A complex128 moves as two halves.
            axes.insert(-1, (parts, 1, 1, 1, 0))

        shape, *self._strides = zip(*axes)
        self._rows = Rows(shape, self._strides)
        self.along_columns = bool(axes[-1][4])
        self.tile = streaming_tile(self._rows.width, self._carrier.itemsize)
        if axes[-1][1] > 1 and self.tile.columns > _NARROW:  # Square tiles suit a transposition.
            self.tile = Tile(_NARROW // 2, _NARROW, self.tile.vector, self.tile.warps)
        self.src_step = axes[-1][2] if self.along_columns else src_step

    def plan(self, bounds: tuple[object, ...] | None = None) -> Plan:
        from ditfuse.kernels.layout import layout_kernel

        rows, tile = self._rows, self.tile
        *strides, position = map(rows.strides, self._strides)
        operands = [
            None if t is None else operand(t, s, self._carrier)
            for t, s in zip(self._tensors, strides)
        ]
        leading = [0 if self.along_columns else Integer(stride) for stride in position[:-1]]
        arguments = (
            rows.extent(tile),
            (*leading, position[-1]) if self._selects else None,
            bounds,
            *tile[:3],
        )
        launch = Launch(layout_kernel, rows.programs(tile), tile.warps, operands, arguments)
        return Plan(launch, elementwise=True)


def _continues(outer: Sequence[int], inner: Sequence[int]) -> bool:
    return all(a == b * inner[0] for a, b in zip(outer[1:], inner[1:]))
