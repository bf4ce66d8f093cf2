"""Takes a convolution's bias out of the call, where pointwise work follows that it can join.

After cuDNN, PyTorch adds the bias in a pass of its own, so the same sum has the same bits.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ditfuse.dynamo import nodes, opaque, pointwise
from ditfuse.dynamo.nodes import Caller, aten, value

_Backend: Any = torch._C._ConvBackend  # type: ignore[attr-defined]
_ADD_AFTERWARDS = (_Backend.Cudnn, _Backend.CudnnTranspose)


def _adds_afterwards(x: Tensor, *rest: Any) -> bool:
    """A tensor without data gives the same shapes either way, and is not asked about its sizes."""
    return type(x) is Tensor and torch._C._select_conv_backend(x, *rest) in _ADD_AFTERWARDS


def convolution_and_bias(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> list[Tensor]:
    """Their sum is the convolution. Each call decides, as sizes and settings choose the kernel."""
    shape = (-1, *[1] * (x.dim() - 2))
    if _adds_afterwards(x, weight, bias, *rest):
        return [torch.convolution(x, weight, None, *rest), bias.clone().view(shape)]
    nothing = torch.full_like(bias, -0.0)  # A sum with +0.0 would turn -0.0 into +0.0.
    return [torch.convolution(x, weight, bias, *rest), nothing.view(shape)]


def _decided_at_each_call(node: fx.Node, call: Caller) -> list[Any]:
    parts = call(opaque.EAGER, *opaque.hidden_call(convolution_and_bias, node.args, {}, [0, 1]))
    return [call(operator.getitem, parts, place) for place in (0, 1)]


def _decided_now(node: fx.Node, call: Caller) -> list[Any]:
    """That saves each call a copy of the bias. The choice of kernel reads no values."""
    x, weight, bias, *rest = node.args
    with pointwise.outside_the_trace():
        like = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
            for t in map(value, (x, weight, bias))
        ]
        if not _adds_afterwards(*like, *rest):
            return []
    shape = [-1, *[1] * (value(x).dim() - 2)]
    return [call(node.target, x, weight, None, *rest), call(aten.view.default, bias, shape)]


def take_out(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        joins = pointwise.has_inductor(value(node).device) and nodes.feeds_pointwise(node)
        if joins and node.args[2] is not None and opaque.has_plain_operands(node):
            call = functools.partial(nodes.call_before, node)
            varies = has_free_symbols([value(operand) for operand in node.all_input_nodes])
            if terms := (_decided_at_each_call if varies else _decided_now)(node, call):
                nodes.substitute(node, call(aten.add.Tensor, *terms))
