"""Finds the first operation at which a compiled graph leaves eager's bits."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ditfuse.dynamo import check
from ditfuse.dynamo.lowering import lowered
from ditfuse.dynamo.nodes import copied, value
from ditfuse.runtime.evidence import bits


def _checksum(x: Tensor) -> Tensor:
    """It stands for a tensor, since all of a model's intermediate results would not fit."""
    own = bits(torch.where(x.isnan(), 0, x) if x.is_floating_point() else x).long()
    return (own * own + own).sum()  # Squared, so that errors up and down do not cancel.


def _with_checksums(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A graph that returns a checksum for each operation, and those operations."""
    tapped = copied(graph)
    operations = [n for n in tapped.graph.nodes if n.op.startswith("call") and _is_wide(value(n))]
    checksums = []
    for node in operations:
        with tapped.graph.inserting_after(node):
            checksums.append(tapped.graph.call_function(_checksum, (node,)))
    tapped.graph.output_node().args = (tuple(checksums),)
    tapped.recompile()
    return tapped, operations


def _is_wide(x: object) -> bool:
    """PyTorch cannot compute with fp8, so its errors show at the operation that reads it."""
    return isinstance(x, Tensor) and not (x.is_floating_point() and x.element_size() == 1)


def _described(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    name = getattr(node.target, "__name__", node.target)
    return f"`{name}`" + "".join(f" ({file}:{line})" for file, line in frames[-1:])


def first_difference(graph: fx.GraphModule, inputs: Sequence[Any], drawing: bool | None) -> str:
    """Compiles the graph once more, with a checksum after each operation."""
    tapped, operations = _with_checksums(graph)
    try:
        compiled = lowered(copied(tapped), inputs)
        found, expected = (
            check.on_the_side(run, inputs, compiled.written, drawing)
            for run in (compiled.run, tapped.forward)
        )
    except Exception as error:  # A failed search must not fail the user's call.
        return f"at an operation that could not be found ({type(error).__name__})"
    for node, own, due in zip(operations, found, expected):
        if not torch.equal(own, due):
            return f"first at {_described(node)}"
    last = ", ".join(map(_described, graph.graph.output_node().all_input_nodes[:1]))
    return f"in its strides or in what it fuses up to {last or 'its end'}"
