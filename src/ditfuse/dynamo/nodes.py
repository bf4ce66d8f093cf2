"""Reads and edits the nodes of an FX graph, whose values are tensors without data."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ditfuse.runtime.call import KERNEL_DTYPES

aten = torch.ops.aten
Caller = Callable[..., Any]
"""Calls an operator: on tensors, or by adding a node."""


def copied(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy with the same weights and constants."""
    return fx.GraphModule(graph, copy.deepcopy(graph.graph))


def value(node: object) -> Any:
    """What a node computes, in Dynamo's graph or in that of ATen operators."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def main_device(graph: fx.Graph) -> torch.device:
    tensors = tree_leaves([value(node) for node in graph.nodes])
    devices = (tensor.device for tensor in tensors if isinstance(tensor, Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def is_kernel_operand(node: object) -> bool:
    x = value(node)
    return isinstance(x, Tensor) and x.dtype in KERNEL_DTYPES and x.dim() > 0 and 0 not in x.shape


def layout(x: Tensor) -> list[Any]:
    """Its dtype, sizes and strides, but for the stride of an axis of 1, which means nothing."""
    steps = (0 if statically_known_true(n == 1) else s for n, s in zip(x.shape, x.stride()))
    return [x.dtype, *x.shape, *steps]


def is_call(node: object, target: object) -> bool:
    """Whether it calls `target`, and has no keyword such as `alpha`."""
    return isinstance(node, fx.Node) and node.target is target and not node.kwargs


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def partner(user: fx.Node | None, target: object, node: fx.Node) -> Any:
    """The other operand, if `user` combines `node` with one by the commutative `target`."""
    if user is None or not is_call(user, target) or len(user.args) != 2:
        return None
    others = [operand for operand in user.args if operand is not node]
    return others[0] if len(others) == 1 else None


def is_cast(node: Any) -> bool:
    """Whether it changes a tensor's dtype, and neither its device nor its memory format."""
    return (
        getattr(node, "target", None) is aten._to_copy.default
        and node.kwargs.get("memory_format") in (None, torch.preserve_format)
        and value(node).device == value(node.args[0]).device
    )


def narrow(x: Any) -> Any:
    """The 16-bit tensor of which it is an fp32 copy, or else itself."""
    widened = is_cast(x) and value(x).dtype == torch.float32 and is_kernel_operand(x.args[0])
    return x.args[0] if widened else x


def feeds_pointwise(node: fx.Node) -> bool:
    """Whether only pointwise operations read it, be it through views."""

    def is_pointwise(user: Any) -> bool:
        if user.target is operator.getitem or getattr(user.target, "is_view", False):
            return feeds_pointwise(user)
        return torch.Tag.pointwise in getattr(user.target, "tags", ()) or is_cast(user)

    return all(map(is_pointwise, node.users))


def results_of(target: Any, arguments: Sequence[Any], **keywords: Any) -> Any:
    values = map_arg(tuple(arguments), value)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        return target(*values, **keywords)


def call_now(target: Any, *arguments: Any, **keywords: Any) -> Any:
    return target(*arguments, **keywords)


def call_before(at: fx.Node, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
    with at.graph.inserting_before(at):
        call = at.graph.call_function(target, arguments, keywords)
    call.meta["val"] = results_of(target, arguments, **keywords)
    return call


def substitute(old: fx.Node, new: fx.Node) -> None:
    """Keeps the new node if it has the old one's dtype, shape and strides, and else the old."""
    if layout(value(new)) == layout(value(old)):
        new.meta["val"] = value(old)
        old.replace_all_uses_with(new)
    erase_unused(old)
    erase_unused(new)


def replace(nodes: Sequence[fx.Node], target: Any, arguments: Sequence[Any], at: fx.Node) -> None:
    """Puts a call before `at`, whose list of results takes the place of `nodes`."""
    graph, values = at.graph, [value(node) for node in nodes]
    with graph.inserting_before(at):
        call = graph.call_function(target, tuple(arguments))
        results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(nodes))]
    call.meta["val"] = values
    for node, result, own in zip(nodes, results, values):
        result.meta["val"] = own
        node.replace_all_uses_with(result)


def replace_if_alike(nodes: Sequence[fx.Node], target: Any, call: Sequence[Any]) -> bool:
    """Replaces the nodes by one of our ops, if its results have their dtypes, shapes and strides.

    The op takes the place of the last node, so nothing before that may read the others.
    """
    results = results_of(target, call)
    if [layout(y) for y in results] != [layout(value(node)) for node in nodes]:
        return False
    replace(nodes, target, call, nodes[-1])
    for node in reversed(nodes):
        erase_unused(node)
    return True


def erase_unused(node: fx.Node) -> None:
    """Erases it if nothing reads it, and then what only it read."""
    if not (node.users or node._erased or node.is_impure()):
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            erase_unused(operand)
