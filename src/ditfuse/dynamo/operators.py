"""Sorts ATen's operators: Inductor gets only those that it cannot get wrong, or is tried on."""

import enum
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo.nodes import aten, is_cast, value

_MOVES = {
    *(aten.clone, aten.copy, aten.lift_fresh_copy, aten.unsafe_split),
    *(aten.cat, aten.stack, aten.constant_pad_nd, aten.repeat, aten.flip, aten.roll),
    *(aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.embedding),
    *(aten.slice_scatter, aten.select_scatter, aten.as_strided_scatter),
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
}
_CHECKED_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Role(enum.Enum):
    LEFT = enum.auto()
    """It does no arithmetic on floats, or is opaque already."""
    POINTWISE = enum.auto()
    """It is Inductor's if a trial gives eager's bits."""
    EAGER = enum.auto()
    """It keeps PyTorch's own kernel."""


def _joins_nothing(node: fx.Node) -> bool:
    """Inductor turns a `cat` of one tensor into a copy, with other strides than eager's."""
    parts: Any = node.args[0] if node.target is aten.cat.default else ()
    return sum(not statically_known_true(value(x).numel() == 0) for x in parts) == 1


def role(node: fx.Node, device: torch.device) -> Role:
    """`device` is the one that the graph is compiled for."""
    op: Any = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return Role.LEFT
    results = tree_leaves(value(node))
    if op.is_view or op._schema.is_mutable or not any(isinstance(y, Tensor) for y in results):
        return Role.LEFT
    operands = [value(operand) for operand in node.all_input_nodes]
    tensors = [x for x in (*operands, *results) if isinstance(x, Tensor)]
    ordinary = all(x.device == device and not x.is_complex() for x in tensors)
    if node.meta.get("unbacked_bindings") or op.overloadpacket is aten._unsafe_view:
        return Role.LEFT  # The first defines a size, and the second is a view in all but name.
    if op.overloadpacket in _MOVES and ordinary:
        return Role.EAGER if _joins_nothing(node) else Role.LEFT
    if not ((torch.Tag.pointwise in op.tags or is_cast(node)) and ordinary and len(results) == 1):
        return Role.EAGER
    floats = [x.dtype for x in tensors if x.is_floating_point()]
    if not floats:
        return Role.LEFT
    triable = all(isinstance(x, Tensor) for x in operands) and {*floats} <= {*_CHECKED_DTYPES}
    return Role.POINTWISE if triable else Role.EAGER
