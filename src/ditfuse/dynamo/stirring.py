"""Inputs for the check that can show a difference, whatever the first call's values are.

Zeros, NaNs and a gate whose weights start at zero would all hide one.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo.nodes import value
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.evidence import Noise
from ditfuse.runtime.experiment import Postponed
from ditfuse.runtime.overlap import has_memory

DULL = "no call has had values that could show a difference"
_CHECKS_VALUES = re.compile("assert|check|^item|^cond|bernoulli|nomial|poisson|^normal_?$|entropy")
_FEW = 64  # A smaller tensor, such as a timestep, is often constant for good.


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def _is_picky(node: fx.Node) -> bool:
    """Whether other floats could make it fail, or give a bad index. That would ruin the GPU."""
    operands, results = (
        [x for x in tree_leaves(own) if isinstance(x, Tensor)]
        for own in ([*map(value, node.all_input_nodes)], value(node))
    )
    if node.op == "output" or all(map(_is_integer, operands)):
        return False
    name = getattr(node.target, "__name__", str(node.target))
    return any(map(_is_integer, results)) or bool(_CHECKS_VALUES.search(name))


def _is_constant(x: Tensor) -> bool:
    least, most = x.aminmax()
    return not least < most


def places_to_stir(graph: fx.Graph, inputs: Sequence[Any]) -> list[int]:
    """Those of the floats that are no weights, and of constant weights.

    What is read before a picky operation keeps its values, so those must be able to show something.
    """
    last = max(filter(_is_picky, graph.nodes), default=None)
    free, kept = [], set()
    for place, (node, x) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs)):
        if not (isinstance(x, Tensor) and has_memory(x) and x.dim()):
            continue
        is_float, is_weight = x.dtype in (*KERNEL_DTYPES, torch.float64), type(x) is nn.Parameter
        if not is_float or (last is not None and any(user <= last for user in node.users)):
            kept.add(x.untyped_storage().data_ptr())
            if is_float and not is_weight and x.numel() >= _FEW and _is_constant(x):
                raise Postponed(DULL)
        elif not is_weight or _is_constant(x):
            free.append(place)
    return [place for place in free if inputs[place].untyped_storage().data_ptr() not in kept]


def stir(x: Tensor, seed: int) -> None:
    """Each value keeps its sign, which a root or a logarithm may need."""
    x = x.as_strided([size if step else 1 for size, step in zip(x.shape, x.stride())], x.stride())
    factor = (Noise(x.device, seed)(x.shape) / 2).exp()
    x.copy_(torch.where(x.isfinite() & (x != 0), x * factor, factor / 8))
