"""Writes pointwise operations in other words, where Inductor gives a zero the wrong sign."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ditfuse.dynamo import nodes, pointwise
from ditfuse.dynamo.nodes import Caller, aten, value
from ditfuse.runtime.selfcheck import same_bits


def _relu(call: Caller, x: Any) -> Any:
    return call(aten.where.self, call(aten.le.Scalar, x, 0), call(aten.zeros_like.default, x), x)


_SPELLINGS: dict[Any, Callable[[Caller, Any], Any]] = {
    aten.neg.default: lambda call, x: call(aten.mul.Tensor, x, -1),
    aten.relu.default: _relu,
}


@functools.cache
def _means_the_same(op: Any, dtype: torch.dtype, device: torch.device) -> bool:
    with pointwise.outside_the_trace():
        x = pointwise.values_for(pointwise.Operand(0, dtype, device, True))
        return same_bits(_SPELLINGS[op](nodes.call_now, x), op(x))


def respell(graph: fx.Graph) -> None:
    for op, spelling in _SPELLINGS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            y = value(node)
            suits = nodes.is_kernel_operand(node) and pointwise.has_inductor(y.device)
            if suits and _means_the_same(op, y.dtype, y.device):
                call = functools.partial(nodes.call_before, node)
                nodes.substitute(node, spelling(call, *node.args))
