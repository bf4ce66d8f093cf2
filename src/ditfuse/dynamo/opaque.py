"""Hides a call from the compilers, so that it runs PyTorch's own kernel on eager's layouts."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ditfuse.dynamo import nodes
from ditfuse.dynamo.nodes import aten, value
from ditfuse.runtime.guards import picker

Runner = Callable[[Sequence[Tensor], Sequence[int]], list[Tensor]]

runners: dict[str, Runner] = {}
"""Each hidden call by its description, which is all that the compilers' caches know of it."""


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    """Without `out`, newer releases go through Python, to give an outer product its own kernel."""
    batch, rows, terms = a.shape
    return torch.bmm(a, b, out=None if terms == 1 else a.new_empty(batch, rows, b.shape[2]))


def _unless_traced(op: Any, quicker: Any) -> Any:
    """Either would fix a dynamic size: `_bmm` tests one, and an attention returns two as `int`."""
    return lambda x, *rest, **options: (quicker if type(x) is Tensor else op)(x, *rest, **options)


_CUDNN_ATTENTION = aten._scaled_dot_product_cudnn_attention.default
# These reach the same kernels, but read their arguments in half the time.
_QUICKER = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.convolution.default: torch.convolution,
    aten.bmm.default: _unless_traced(aten.bmm.default, _bmm),
    _CUDNN_ATTENTION: _unless_traced(_CUDNN_ATTENTION, torch._scaled_dot_product_cudnn_attention),
}


def _run(description: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    return runners[description](tensors, sizes)


_library = torch.library.Library("ditfuse_graph", "DEF")
_library.define(
    "eager(str description, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("eager", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ditfuse_graph::eager", _run, lib=_library)
EAGER = torch.ops.ditfuse_graph.eager.default


@dataclass(frozen=True)
class _Slot:
    is_size: bool
    place: int
    holds_pairs: bool = False
    """The function takes it as complex numbers."""


def _varies(item: Any) -> bool:
    return type(item) is _Slot or (type(item) is tuple and any(map(_varies, item)))


def _is_flat(item: Any) -> bool:
    """Whether it is a constant, or a tensor that is passed on as it is."""
    return not (item.is_size or item.holds_pairs) if type(item) is _Slot else not _varies(item)


def _filled(item: Any, operands: Sequence[Sequence[Any]]) -> Any:
    if type(item) is _Slot:
        operand = operands[item.is_size][item.place]
        return torch.view_as_complex(operand) if item.holds_pairs else operand
    return tuple(_filled(inner, operands) for inner in item) if type(item) is tuple else item


def _runner(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], picks: Sequence[int] | None
) -> Runner:
    """`picks` are the results that are read, of a function that has several."""
    function = _QUICKER.get(function, function)

    def general(*operands: Sequence[Any]) -> list[Tensor]:
        keywords = {name: _filled(item, operands) for name, item in kwargs.items()}
        result = function(*_filled(args, operands), **keywords)
        return [result] if picks is None else [result[place] for place in picks]

    if any(map(_varies, kwargs.values())) or not all(map(_is_flat, args)):
        return general
    # The usual cases are written for speed: a short block waits for the host.
    if picks is None and not kwargs and all(map(_varies, args)):
        return lambda tensors, _: [function(*tensors)]
    pick = picker([len(args) + a.place if _varies(a) else i for i, a in enumerate(args)])
    if picks is None:
        return lambda tensors, _: [function(*pick((*args, *tensors)), **kwargs)]
    read = picker(picks)
    return lambda tensors, _: [*read(function(*pick((*args, *tensors)), **kwargs))]


def hidden_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], picks: Sequence[int] | None
) -> tuple[str, list[Any], list[Any]]:
    """The arguments for `EAGER`. Those of `function` may be nodes, or what nodes compute."""
    operands: tuple[list[Any], list[Any]] = ([], [])

    def slot(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return tuple(map(slot, item))
        if not isinstance(item, (fx.Node, Tensor, torch.SymInt)):
            return item
        # Inductor's `view_as_complex` is contiguous, and in torch 2.11 it cannot undo that.
        holds_pairs = nodes.is_call(item, aten.view_as_complex.default)
        own = operands[is_size := not isinstance(value(item), Tensor)]
        own.append(item.all_input_nodes[0] if holds_pairs else item)  # type: ignore[union-attr]
        return _Slot(is_size, len(own) - 1, holds_pairs)

    args, kwargs = slot(args), {name: slot(item) for name, item in kwargs.items()}
    description = f"{function.__module__}.{function.__name__}{args}{kwargs}{picks}"
    runners[description] = _runner(function, args, kwargs, picks)
    return description, *operands


def call_hidden(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    return EAGER(*hidden_call(function, args, kwargs, None))[0]


def has_plain_operands(node: fx.Node) -> bool:
    kinds = (Tensor, torch.SymInt, int)
    return all(isinstance(value(operand), kinds) for operand in node.all_input_nodes)


def hide(node: fx.Node, function: Any = None, args: Sequence[Any] = ()) -> None:
    """Replaces a call of an operator, unless it takes or gives other things than tensors.

    If `function` is given, that runs in its place, on `args`.
    """
    call: tuple[Any, Any, Any] = (
        (function, args, {}) if function else (node.target, node.args, node.kwargs)
    )
    several = isinstance(value(node), (list, tuple))
    results = [*node.users] if several else [node]
    picks: Any = [result.args[-1] for result in results] if several else None
    if several and not all(result.target is operator.getitem for result in results):
        return
    if results and has_plain_operands(node) and all(isinstance(value(y), Tensor) for y in results):
        nodes.replace(results, EAGER, hidden_call(*call, picks), node)
        for replaced in dict.fromkeys([*results, node]):
            node.graph.erase_node(replaced)
