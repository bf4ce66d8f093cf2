"""Takes a convolution's bias out of the call, where pointwise work follows that it can join.

After cuDNN, PyTorch adds the bias in a pass of its own, so the same sum has the same bits.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from ditfuse.dynamo import nodes, opaque, pointwise
from ditfuse.dynamo.nodes import aten, value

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


def take_out(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        joins = pointwise.has_inductor(value(node).device) and nodes.feeds_pointwise(node)
        if joins and node.args[2] is not None and opaque.has_plain_operands(node):
            call = functools.partial(nodes.call_before, node)
            parts = call(
                opaque.EAGER, *opaque.hidden_call(convolution_and_bias, node.args, {}, [0, 1])
            )
            terms = (call(operator.getitem, parts, place) for place in (0, 1))
            nodes.substitute(node, call(aten.add.Tensor, *terms))
