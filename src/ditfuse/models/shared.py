"""Recipes for the small modules that several families use."""

from typing import Any

import torch
from diffusers.models import activations, attention, normalization
from torch import Tensor, nn

from ditfuse.models.parts.blocks import is_idle, keeps_dtype, modulated, per_sample
from ditfuse.ops.activation import gelu
from ditfuse.ops.norm import Norm
from ditfuse.ops.row.modulate import modulate
from ditfuse.patching.forwards import untouched
from ditfuse.patching.recipe import Recipe, as_stock, may_bypass


def _norm_alone(module: nn.Module, x: Tensor, /) -> Tensor:
    """A norm that is called after all, for its hooks or by stock code, is still a kernel."""
    norm = Norm.of(module)
    if not keeps_dtype(norm, x):
        return as_stock(
            "its weight has another dtype than its input, or it is on an NPU", module, x
        )
    # diffusers' RMSNorm keeps its input's layout, and a caller's `view` may depend on that.
    out = torch.empty_like(x) if norm.rounding == "before_weight" else None
    return modulate(x, None, norm=norm, out=out)


NORMS = (
    Recipe(nn, "LayerNorm", reviewed="9c0098cf")(_norm_alone),
    Recipe(nn, "RMSNorm", reviewed="70bf1466")(_norm_alone),
    Recipe(normalization, "RMSNorm", reviewed="b1395d22")(_norm_alone),
    Recipe(normalization, "FP32LayerNorm", reviewed="d945a027")(_norm_alone),
)


@Recipe(normalization, "AdaLayerNormZero", reviewed="0c8f43e0")
def ada_norm_zero(
    module: Any,
    x: Tensor,
    timestep: Any = None,
    class_labels: Any = None,
    hidden_dtype: Any = None,
    emb: Any = None,
) -> tuple[Tensor, ...]:
    if module.emb is not None:
        emb = module.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    shift, scale, *rest = module.linear(module.silu(emb)).chunk(6, 1)
    return modulated(module.norm, x, *per_sample(scale, shift)), *rest


@Recipe(normalization, "AdaLayerNormZeroSingle", reviewed="ebf2598c")
def ada_norm_single(module: Any, x: Tensor, emb: Any = None) -> tuple[Tensor, Tensor]:
    shift, scale, gate = module.linear(module.silu(emb)).chunk(3, 1)
    return modulated(module.norm, x, *per_sample(scale, shift)), gate


@Recipe(normalization, "AdaLayerNormContinuous", reviewed="89189a22")
def ada_norm_continuous(module: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    emb = module.linear(module.silu(conditioning_embedding).to(x.dtype))
    return modulated(module.norm, x, *per_sample(*emb.chunk(2, 1)))


def _projected_gelu(module: Any, hidden_states: Tensor) -> Tensor:
    linear = module.proj
    x = linear(hidden_states)
    # In place halves the largest tensor of a block, if no hook can have kept the linear's output.
    ours = untouched(linear, nn.Linear) and not torch.compiler.is_compiling()
    return gelu(x, approximate=module.approximate, out=x if ours else None)


def _feed_forward(module: Any, hidden_states: Tensor, *ignored: object) -> Tensor:
    """Stock's chain, without the calls of modules that only cost the host time."""
    x = hidden_states
    for layer in module.net:
        if type(layer) is activations.GELU and may_bypass(layer, quiet=True):
            x = _projected_gelu(layer, x)
        elif not is_idle(layer):
            x = layer(x)
    return x


MLP = (
    Recipe(activations, "GELU", restates=["GELU.gelu"], reviewed="e1db78e4 8d786378")(
        _projected_gelu
    ),
    Recipe(attention, "FeedForward", reviewed="978c481e")(_feed_forward),
)
