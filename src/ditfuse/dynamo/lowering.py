"""Turns Dynamo's graph into our ops, PyTorch's own kernels, and Inductor's for the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from functorch.compile import aot_module_simplified, make_boxed_func
from torch import Tensor, fx, nn
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode

from ditfuse.dynamo import (
    activations,
    biases,
    complex_products,
    direct,
    norms,
    opaque,
    pointwise,
    respelling,
)
from ditfuse.dynamo.nodes import main_device, value
from ditfuse.dynamo.operators import Role, role
from ditfuse.dynamo.whole import keep_whole


class Lowered(NamedTuple):
    run: Callable[..., Any]
    written: list[int]
    """The places of the inputs that it may write to."""


def rewrite(graph: fx.Graph, device: torch.device) -> None:
    """Edits a graph of ATen operators that writes to nothing."""
    pointwise.drop_divisions_by_one(graph)
    complex_products.write_out(graph)
    norms.fuse(graph)
    biases.take_out(graph)
    respelling.respell(graph)
    roles = {node: role(node, device) for node in graph.nodes}
    inexact = pointwise.inexact([node for node in roles if roles[node] is Role.POINTWISE])
    activations.fuse(graph, inexact)
    for node in roles:
        if not node._erased and (roles[node] is Role.EAGER or node in inexact):
            opaque.hide(node)


def lowered(graph: fx.GraphModule, inputs: Sequence[Any]) -> Lowered:
    """It uses up `graph`."""
    context = TracingContext.try_get() or TracingContext(FakeTensorMode())
    writes = False

    def compile_operators(operators: fx.GraphModule, examples: Sequence[Any]) -> Any:
        nonlocal writes
        assert context.fw_metadata is not None
        writes = any(info.mutates_data for info in context.fw_metadata.input_info)
        device = main_device(operators.graph)
        rewrite(operators.graph, device)
        direct.hide_our_ops(operators.graph)
        operators.recompile()
        if pointwise.has_inductor(device):
            return make_boxed_func(pointwise.by_inductor(operators, examples))
        return make_boxed_func(operators.forward)

    keep_whole(graph)
    with tracing(context):
        run = aot_module_simplified(graph, inputs, compile_operators, decompositions={})
    # The tracer numbers the inputs anew, so we only learn that some input is written.
    # Weights are too large to copy on suspicion, and a write to one shows in its version.
    examples = map(value, graph.graph.find_nodes(op="placeholder"))
    written = [
        place
        for place, (x, example) in enumerate(zip(inputs, examples))
        if writes
        and isinstance(x, Tensor)
        and (example._version or not isinstance(x, nn.Parameter))
    ]
    return Lowered(run, written)
