"""The norms and gated MLPs of T5, of which UMT5 has copies."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import activations

from ditfuse.models.parts.mlp import are_alike
from ditfuse.models.parts.projections import linears
from ditfuse.ops.activation import GEGLU, ActivationCall
from ditfuse.ops.norm import read_written_out
from ditfuse.ops.row.call import MODULATE, row_fields
from ditfuse.patching import autocast
from ditfuse.patching.arguments import Floats
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import Reviewed, hides_a_parameter, may_skip
from ditfuse.runtime.call import KERNEL_DTYPES

Reviewed(activations, "NewGELUActivation", reviewed="4b260b0d")


def norm(module: Any, hidden_states: Floats) -> Tensor | Declined:
    """In fp16, the stream is fp32 and the weight is not."""
    x, own = hidden_states, None if hides_a_parameter(module) else read_written_out(module)
    if own is None or own.width != x.shape[-1] or own.weight.dtype not in KERNEL_DTYPES:  # type: ignore[union-attr]
        return Declined("its weight is not of a dtype and width that the recipe knows")
    return MODULATE(row_fields(x, norm=own, as_eager=True), (None,))[0]


def gated_mlp(module: Any, hidden_states: Floats) -> Tensor | Declined:
    if not may_skip(module.act, activations.NewGELUActivation):
        return Declined("its activation has a hook, or is not T5's GELU")
    gate, up = linears(hidden_states, module.wi_0, module.wi_1)
    if are_alike(gate, up):
        function = "gelu_in_wide_steps" if autocast.widens("pow", gate.device) else "gelu_in_steps"
        (y,) = GEGLU(ActivationCall(gate, up, function), (None,))
    else:
        y = module.act(gate) * up
    del gate, up
    y = module.dropout(y)
    weight = (last := module.wo).weight
    casts = isinstance(weight, Tensor) and weight.dtype != torch.int8
    return last(y.to(weight.dtype) if casts else y)


def family(stock: ModuleType, prefix: str, more: Sequence[Recipe] = ()) -> Family:
    """The recipes for the copy whose class names start with `prefix`."""
    blocks = [
        Recipe(stock, f"{prefix}LayerNorm", reviewed="abaad731")(norm),
        Recipe(stock, f"{prefix}DenseGatedActDense", reviewed="7a8db1e8")(gated_mlp),
    ]
    return Family([*blocks, *more])
