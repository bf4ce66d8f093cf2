"""Gives our kernel both terms of a shift, scale or gate that is a piece of `table + values`.

The kernel adds them as it reads. Inductor would compute each piece in a launch of its own.
"""

import operator
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ditfuse.dynamo import nodes
from ditfuse.dynamo.nodes import aten, is_call, is_kernel_operand, value
from ditfuse.ops.row.fields import PARAMETERS

# The place of the axis among each one's arguments.
_CUTS: dict[object, int] = {
    aten.split.Tensor: 2,
    aten.split_with_sizes.default: 2,
    aten.unbind.int: 1,
}


def _terms(piece: Any) -> list[fx.Node]:
    """The same piece of each term, if it is cut from a sum along an axis that both have."""
    cut = piece.args[0] if is_call(piece, operator.getitem) else None
    if cut is None or cut.target not in _CUTS or cut.kwargs:
        return []
    total, place = cut.args[0], _CUTS[cut.target]
    if not (is_call(total, aten.add.Tensor) and all(map(is_kernel_operand, total.args))):
        return []
    shape = value(total).shape
    axis = (cut.args[place] if len(cut.args) > place else 0) % len(shape) - len(shape)
    for x in map(value, total.args):
        if x.dim() < max(-axis, 2) or not statically_known_true(x.shape[axis] == shape[axis]):
            return []
    cuts = (nodes.call_before(piece, cut.target, x, *cut.args[1:place], axis) for x in total.args)
    return [nodes.call_before(piece, operator.getitem, own, piece.args[1]) for own in cuts]


def taken_in(call: Any) -> Any:
    """A `RowCall` of nodes, with a table for each parameter that has one."""
    for name in PARAMETERS:
        if terms := _terms(getattr(call, name)):
            call = call._replace(**dict(zip((f"{name}_table", name), terms)))
    return call
