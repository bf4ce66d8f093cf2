"""Writes pointwise operations in other words, where Inductor gives a zero the wrong sign."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ditfuse.dynamo import nodes, pointwise
from ditfuse.dynamo.nodes import Caller, aten, value
from ditfuse.runtime import settings
from ditfuse.runtime.evidence import same_bits
from ditfuse.runtime.experiment import Postponed, experiment

Spelling = Callable[[Caller, Any], Any]


def _zero_where(comparison: Any, call: Caller, x: Any) -> Any:
    return call(aten.where.self, call(comparison, x, 0), call(aten.zeros_like.default, x), x)


_SPELLINGS: dict[Any, list[Spelling]] = {
    aten.neg.default: [lambda call, x: call(aten.mul.Tensor, x, -1)],
    # What ReLU makes of -0.0 depends on the release and the device.
    aten.relu.default: [
        functools.partial(_zero_where, c) for c in (aten.le.Scalar, aten.lt.Scalar)
    ],
}


@experiment(settings.operators)
def eagers_spellings(device: torch.device, op: Any, dtype: torch.dtype) -> list[Spelling]:
    with pointwise.outside_the_trace():
        x = pointwise.values_for(pointwise.Operand(0, dtype, device, True))
        return [own for own in _SPELLINGS[op] if same_bits(own(nodes.call_now, x), op(x))]


def respell(graph: fx.Graph) -> None:
    for op in _SPELLINGS:
        for node in graph.find_nodes(op="call_function", target=op):
            y = value(node)
            if nodes.is_kernel_operand(node) and pointwise.has_inductor(y.device):
                with contextlib.suppress(Postponed):
                    for spelling in eagers_spellings(y.device, op, y.dtype)[:1]:
                        call = functools.partial(nodes.call_before, node)
                        nodes.substitute(node, spelling(call, *node.args))
