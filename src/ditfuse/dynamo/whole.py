"""Functions that tracing would take apart into other arithmetic than eager's. They stay whole."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ditfuse.dynamo import opaque
from ditfuse.dynamo.nodes import is_kernel_operand, value
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.ops.reduction import WIDEST
from ditfuse.ops.row.plain_norms import rms_norm

# Their parameters have PyTorch's names, because a call may use them as keywords.


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    usual = [*normalized_shape] == [input.shape[-1]] and input.shape[-1] <= WIDEST
    if usual and (weight is None or weight.dtype == input.dtype):
        return rms_norm(input, weight, torch.finfo(torch.float32).eps if eps is None else eps)
    return opaque.call_hidden(F.rms_norm, input, normalized_shape, weight, eps)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if 3 <= input.dim() <= 5 and all(p is None or p.dtype == input.dtype for p in (weight, bias)):
        return group_norm(input, int(num_groups), weight, bias, eps)
    return opaque.call_hidden(F.group_norm, input, num_groups, weight, bias, eps)


def _interpolate(*args: Any, **kwargs: Any) -> Tensor:
    return opaque.call_hidden(F.interpolate, *args, **kwargs)


_STAND_INS: dict[object, Any] = {
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    F.interpolate: _interpolate,
}


def keep_whole(graph: fx.GraphModule) -> None:
    """Edits Dynamo's graph. A call whose dtype autocast has changed is left to the tracer."""
    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target in _STAND_INS:
            x = node.args[0] if node.args else node.kwargs.get("input")
            if is_kernel_operand(x) and value(x).dtype == value(node).dtype:
                node.target = _STAND_INS[node.target]
    graph.recompile()
