"""Finds each norm with the residual before it and the modulation after it, and makes them one op.

A `RowCall` here holds nodes in place of tensors. It grows by a stage for each operation that fits.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from ditfuse.dynamo import nodes, tables
from ditfuse.dynamo.nodes import (
    aten,
    is_call,
    is_cast,
    is_kernel_operand,
    narrow,
    only_user,
    partner,
    value,
)
from ditfuse.ops.reduction import WIDEST
from ditfuse.ops.row.call import RowCall

_ours = torch.ops.ditfuse
ADD, MUL = aten.add.Tensor, aten.mul.Tensor


class Match(NamedTuple):
    call: Any
    last: fx.Node
    """The node whose value the call gives."""

    def grown(self, last: Any, **fields: Any) -> "Match":
        return Match(self.call._replace(**fields), last)


def _norm(x: Any, last: fx.Node, kind: str, eps: Any, **affine: Any) -> Match | None:
    """A norm of `x.float()` reads x itself, and keeps its result in fp32."""
    if not (is_kernel_operand(x) and isinstance(eps, (float, int)) and eps >= 0):
        return None
    rounding = "fp32" if value(last).dtype == torch.float32 else "output"
    call = RowCall(narrow(x), kind=kind, eps=float(eps), rounding=rounding, as_eager=True, **affine)
    return Match(call, last) if value(x).shape[-1] <= WIDEST else None


def _first_result(node: fx.Node) -> fx.Node | None:
    used = [user for user in node.users if user.users]
    is_first = len(used) == 1 and used[0].target is operator.getitem and used[0].args[1] == 0
    return used[0] if is_first else None


def _layer_norm(node: fx.Node) -> Match | None:
    x, shape, weight, bias, eps = node.args
    dtypes = {value(t).dtype for t in (x, weight, bias) if t is not None}
    result = _first_result(node)
    if result is None or len(shape) != 1 or len(dtypes) != 1:  # type: ignore[arg-type]
        return None
    return _norm(x, result, "layer", eps, weight=weight, bias=bias)


def _our_norm(node: fx.Node) -> Match | None:
    call, result = RowCall(*node.args), _first_result(node)  # type: ignore[arg-type]
    if result is None or any(value(p).dtype != value(result).dtype for p in node.all_input_nodes):
        return None
    return _norm(call.x, result, call.kind, call.eps, weight=call.weight, bias=call.bias)


def _squared(node: Any) -> Any:
    if is_call(node, aten.pow.Tensor_Scalar) and node.args[1] == 2:
        return node.args[0]
    return node.args[0] if is_call(node, MUL) and node.args[0] is node.args[1] else None


def _written_out_norm(mean: fx.Node) -> Match | None:
    """`x * rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)`."""
    squares, axes, *keeps = mean.args
    x, total = _squared(squares), only_user(mean)
    if x is None or value(x).dtype != torch.float32 or keeps != [True] or mean.kwargs:
        return None
    root = total and only_user(total)
    if axes not in ([-1], [value(x).dim() - 1]) or not is_call(root, aten.rsqrt.default):
        return None
    assert root is not None
    product = only_user(root)
    if product is None or narrow(partner(product, MUL, root)) is not narrow(x):
        return None
    return _norm(x, product, "rms_by_mean", partner(total, ADD, mean))


_FINDERS = {
    aten.native_layer_norm.default: _layer_norm,
    aten.mean.dim: _written_out_norm,
    _ours.norm.default: _our_norm,
}


def _next_operand(match: Match, target: object) -> tuple[Any, Any]:
    """The next operation and its other tensor, if it is a `target` that keeps the shape."""
    user = only_user(match.last)
    other = partner(user, target, match.last)
    fits = is_kernel_operand(other) and value(user).shape == value(match.last).shape
    return (user, other) if fits and value(other).device == value(user).device else (None, None)


def _next_cast(match: Match) -> Any:
    user = only_user(match.last)
    return user if is_cast(user) and is_kernel_operand(user) else None


def _is_better_left(cast: fx.Node) -> bool:
    """Inductor widens as it reads, where our kernel would write twice the bytes."""
    return narrow(cast) is not cast and nodes.feeds_pointwise(cast)


def _is_weight(match: Match, operand: Any) -> bool:
    return operand is not None and value(operand).shape == value(match.last).shape[-1:]


def _with_weight(match: Match) -> Iterator[Match]:
    """The ways in which a norm that is written out applies its weight and rounds."""
    dtype = value(match.call.x).dtype
    product, weight = _next_operand(match, MUL)
    if match.call.kind == "rms_by_mean" and _is_weight(match, weight):
        yield (match := match.grown(product, weight=weight))
    cast = _next_cast(match)
    if match.call.rounding != "fp32" or cast is None or value(cast).dtype != dtype:
        return
    yield (match := match.grown(cast, rounding="output"))
    product, weight = _next_operand(match, MUL)
    unweighted = match.call.kind == "rms_by_mean" and match.call.weight is None
    if unweighted and _is_weight(match, weight) and value(weight).dtype == dtype:
        yield match.grown(product, weight=weight, kind="rms", rounding="before_weight")


def _with_modulation(match: Match) -> Iterator[Match]:
    product, scale = _next_operand(match, MUL)
    if product:
        one = is_call(scale, ADD) and scale.args[1:] == (1,) and is_kernel_operand(scale.args[0])
        yield (match := match.grown(product, scale=scale.args[0] if one else scale, plus_one=one))
    total, shift = _next_operand(match, ADD)
    if total:
        yield (match := match.grown(total, shift=shift))
    if (cast := _next_cast(match)) and not _is_better_left(cast):
        yield match.grown(cast, out_dtype=value(cast).dtype)


def _gated(node: Any, shape: torch.Size) -> dict[str, Any] | None:
    if is_call(node, MUL) and len(node.users) == 1 and all(map(is_kernel_operand, node.args)):
        for update, gate in (node.args, node.args[::-1]):
            if value(update).shape == shape:
                return {"update": update, "gate": gate}
    return None


def _residual(stream: Any) -> dict[str, Any] | None:
    """The fields for `x + gate * update`, or for that in fp32 and rounded to the stream's dtype."""
    total, rounds = stream, is_cast(stream)
    if rounds:
        total = stream.args[0]
    if not (is_call(total, ADD) and all(map(is_kernel_operand, total.args))):
        return None
    if rounds and len(total.users) > 1:
        return None
    for x, update in (total.args, total.args[::-1]):
        if value(x).shape == value(total).shape and (gated := _gated(update, value(x).shape)):
            return gated | {"x": narrow(x) if value(update).dtype == torch.float32 else x}
    x, update = total.args
    return {"x": x, "update": update} if value(x).shape == value(total).shape else None


def _is_only_read_by(stream: fx.Node, match: Match) -> bool:
    """Whether nothing else reads the stream before the match's last node, where the op will be."""

    def is_absorbed(node: fx.Node) -> bool:
        inner = node < match.last and node not in match.call and all(map(is_absorbed, node.users))
        return node is match.last or inner

    read_once = match.call.count(stream) == 1
    return read_once and all(user > match.last or is_absorbed(user) for user in stream.users)


def _replace(match: Match) -> bool:
    stream = match.call.x
    fields = _residual(stream)
    if fields and _is_only_read_by(stream, match):
        rounding = {"dtype": value(stream).dtype} if is_cast(stream) else {}
        call = match.call._replace(**fields, **rounding, out_dtype=value(match.last).dtype)
        op = _ours.residual_modulate.default
        if nodes.replace_if_alike([stream, match.last], op, tables.taken_in(call)):
            return True
    return nodes.replace_if_alike([match.last], _ours.modulate.default, tables.taken_in(match.call))


def fuse(graph: fx.Graph) -> None:
    for node in [*graph.nodes]:
        find = _FINDERS.get(node.target)
        match = find(node) if find and not node._erased else None
        if match:
            matches = [match, *_with_weight(match)]
            matches += _with_modulation(matches[-1])
            any(map(_replace, reversed(matches)))  # The longest that keeps eager's strides.
