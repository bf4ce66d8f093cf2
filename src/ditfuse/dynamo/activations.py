"""Gives our kernels the activations for which Inductor does not have eager's bits."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ditfuse.dynamo import nodes
from ditfuse.dynamo.nodes import aten, is_kernel_operand, only_user, partner, value
from ditfuse.ops.activation import ActivationCall
from ditfuse.ops.channel.call import ChannelCall

_ours = torch.ops.ditfuse


def _function(node: fx.Node) -> tuple[Any, str] | None:
    """The op that computes it with or without a second factor, and that op's name for it."""
    if node.target is aten.gelu.default:
        tanh = node.kwargs.get("approximate") == "tanh"
        return _ours.geglu.default, "gelu_tanh" if tanh else "gelu_erf"
    known: dict[object, tuple[Any, str]] = {
        aten.silu.default: (_ours.swiglu.default, "silu"),
        aten.sigmoid.default: (_ours.glu.default, "sigmoid"),
    }
    return known.get(node.target)


def _into_group_norm(node: fx.Node) -> bool:
    """SiLU is the last stage of a group norm's kernel, so there it costs no pass at all."""
    x: Any = node.args[0]
    source = x.all_input_nodes[0] if x.all_input_nodes else None
    if not nodes.is_call(source, _ours.group_norm.default) or only_user(x) is not node:
        return False
    call = ChannelCall(*source.args)  # type: ignore[union-attr]
    return not call.activation and nodes.replace_if_alike(
        [node], _ours.group_norm.default, call._replace(activation="silu")
    )


def _ends(node: fx.Node) -> tuple[Any, fx.Node]:
    """Its input and its result. `f(x.float()).to(x.dtype)` is `f(x)`, which computes in fp32."""
    x, cast = nodes.narrow(node.args[0]), only_user(node)
    if cast and nodes.is_cast(cast) and value(cast).dtype == value(x).dtype:
        return x, cast
    return node.args[0], node


def _with_its_product(gate: Any, node: fx.Node, op: Any, function: str) -> bool:
    product = only_user(node)
    up = partner(product, aten.mul.Tensor, node)
    if product is None or not is_kernel_operand(up):
        return False
    if (value(up).dtype, value(product).shape) != (value(gate).dtype, value(gate).shape):
        return False
    return nodes.replace_if_alike([product], op, ActivationCall(gate, up, function))


def fuse(graph: fx.Graph, inexact: Collection[fx.Node]) -> None:
    for node in [*graph.nodes]:
        found = _function(node)
        if node._erased or not (found and is_kernel_operand(node.args[0])):
            continue
        op, function = found
        if function == "silu" and _into_group_norm(node):
            continue
        gate, result = _ends(node)
        if node in inexact and not _with_its_product(gate, result, op, function):
            nodes.replace_if_alike([result], op, ActivationCall(gate, None, function))
