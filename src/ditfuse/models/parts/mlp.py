"""The activations between an MLP's linears."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ditfuse.models.parts.norms import kernel_pays
from ditfuse.models.parts.projections import linears
from ditfuse.models.parts.remaking import made
from ditfuse.ops.activation import GEGLU, GELU, SWIGLU, geglu, gelu, gelu_function, swiglu
from ditfuse.patching.recipe import note_called
from ditfuse.patching.record import is_direct
from ditfuse.patching.skipping import Reviewed, may_skip
from ditfuse.runtime.call import KERNEL_DTYPES

AFTER_SWIGLU: dict[type, Callable[..., Tensor | None]] = {}
"""By the type of its weight, a linear that takes SwiGLU's operands. It may give None."""


def _dropout(module: Any, input: Tensor) -> Tensor:
    return module.forward(input) if module.training else input


Reviewed(nn, "Dropout", reviewed="34222a56", quickly=_dropout)
Reviewed(nn, "GELU", reviewed="b3654861")
Reviewed(nn, "Identity", reviewed="97dd0808")
Reviewed(nn, "SiLU", reviewed="3de42e32")


def is_usual(x: Tensor) -> bool:
    """Whether an activation's kernel gives `x` the dtype and strides that PyTorch would."""
    in_order = x.is_contiguous() or sorted(strides := x.stride(), reverse=True) == [*strides]
    return in_order and x.dtype in KERNEL_DTYPES


def projected_gelu(module: nn.Module, x: Tensor, approximate: str) -> Tensor:
    """`gelu(module(x))`."""
    x = module(x)
    if x.requires_grad:  # A kernel could not work in place, and would be no faster.
        return made(functools.partial(F.gelu, approximate=approximate), x)
    if not (kernel_pays(x, dearer=4) and is_usual(x)):  # It is quicker, but saves no pass.
        return F.gelu(x, approximate=approximate)
    # In place halves the largest tensor of a block, if no hook can have kept the linear's output.
    ours = may_skip(module, nn.Linear) and not is_dynamo_compiling()
    return gelu(x, approximate=approximate, out=x if ours else None)


def are_alike(gate: Tensor, up: Tensor) -> bool:
    """Whether a kernel gives `activation(gate) * up` as PyTorch would."""
    return is_usual(gate) and (gate.dtype, gate.shape) == (up.dtype, up.shape)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return made(swiglu, gate, up) if are_alike(gate, up) else F.silu(gate) * up


def gated_gelu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate) * up`, with the tanh approximation."""
    if are_alike(gate, up):
        return geglu(gate, up, approximate="tanh")
    return F.gelu(gate, approximate="tanh") * up


def taking_swiglu(
    last: Any, gate: Tensor, up: Tensor | None = None, before: Tensor | None = None
) -> Tensor | None:
    """`last(cat([before, swiglu(gate, up)]))`, if that linear can do the activation too."""
    is_plain = not is_dynamo_compiling() and is_direct(last) and may_skip(last, nn.Linear)
    if not (is_plain and (take := AFTER_SWIGLU.get(type(last._parameters.get("weight"))))):
        return None
    gate, up = gate.tensor_split(2, -1) if up is None else (gate, up)
    fits = before is None or (before.dtype, before.shape[:-1]) == (gate.dtype, gate.shape[:-1])
    return take(last, gate, up, before) if fits and are_alike(gate, up) else None


def swiglu_mlp(x: Tensor, to_gate: Any, to_up: Any, last: Any) -> Tensor:
    """`last(silu(to_gate(x)) * to_up(x))`."""
    gate, up = linears(x, to_gate, to_up)
    if (y := taking_swiglu(last, gate, up)) is not None:
        return y
    y = gated_silu(gate, up)
    del gate, up
    return last(y)


def swiglu_of_halves(both: Tensor, up_first: bool, before: Tensor | None = None) -> Tensor:
    return SWIGLU((both, None, "silu", True, up_first, before), (None,))[0]


def geglu_of_halves(both: Tensor) -> Tensor:
    """As in diffusers' GEGLU, whose gate is the second."""
    return GEGLU((both, None, "gelu_erf", True, True, None), (None,))[0]


def _gelu(x: Tensor, function: str, before: Tensor | None = None) -> Tensor:
    return GELU((x, None, function, False, False, before), (None,))[0]


def beside(y: Tensor, activate: Callable[..., Tensor], hidden: Tensor, option: object) -> Tensor:
    """`cat([y, activate(hidden, option)], -1)`, which the activation does if it is given y."""
    if y.dtype is hidden.dtype and y.shape[:-1] == hidden.shape[:-1]:
        return made(activate, hidden, option, y)
    return torch.cat([y, activate(hidden, option)], -1)


def attention_beside_mlp(block: Any, x: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
    """A single block's `cat([attention(x), act_mlp(proj_mlp(x))], -1)`."""
    hidden, activation = block.proj_mlp(x), block.act_mlp
    if not may_skip(activation, nn.GELU):
        note_called(activation)
        hidden = activation(hidden)
        return torch.cat([attention(x), hidden], 2)
    return beside(attention(x), _gelu, hidden, gelu_function(activation.approximate))
