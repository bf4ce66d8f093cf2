"""Recipes for the small modules that several families use."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from diffusers.models import activations, attention, normalization
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ditfuse.models.parts.blocks import modulated, per_sample
from ditfuse.models.parts.mlp import geglu_of_halves, is_usual, projected_gelu, swiglu_of_halves
from ditfuse.models.parts.norms import kernel_pays, norm_alone
from ditfuse.models.parts.remaking import made
from ditfuse.patching.arguments import Floats, PerSample, Tokens
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.record import is_direct
from ditfuse.patching.skipping import may_skip

NORMS = (
    Recipe(normalization, "RMSNorm", reviewed="b1395d22")(norm_alone),
    Recipe(normalization, "FP32LayerNorm", reviewed="d945a027")(norm_alone),
)


@Recipe(normalization, "AdaLayerNormZero", reviewed="0c8f43e0")
def ada_norm_zero(
    module: Any,
    x: Tokens,
    timestep: Any = None,
    class_labels: Any = None,
    hidden_dtype: Any = None,
    emb: PerSample | None = None,
) -> tuple[Tensor, ...]:
    if module.emb is not None:
        emb = module.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    return _modulated_by(module.norm, x, module.linear(module.silu(emb)))


def _modulated_by(
    norm: nn.Module, x: Tensor, parameters: Tensor, into: object = None
) -> tuple[Tensor, ...]:
    shift, scale, *rest = parameters.chunk(6, 1)
    return modulated(norm, x, *per_sample(scale, shift), into=into), *rest


def both_ada_norms(
    block: Any, image: Tensor, text: Tensor, emb: Tensor, text_emb: Tensor
) -> tuple[Tensor, list[Tensor], Tensor, list[Tensor]]:
    """Each stream's modulation, and its other parameters. Two usual norms share their SiLU."""
    own, other = block.norm1, block.norm1_context
    if (
        not is_dynamo_compiling()
        and is_direct(block)
        and emb is text_emb
        and type(own).__call__ is type(other).__call__ is ada_norm_zero.directly
        and own.emb is other.emb is None
        and may_skip(own.silu, nn.SiLU) & may_skip(other.silu, nn.SiLU)
        and not (own.silu.inplace or other.silu.inplace or emb.requires_grad)
    ):
        first, second = own.linear(emb := F.silu(emb)), other.linear(emb)
        y, *parameters = _modulated_by(own.norm, image, first, block.attn)
        t_y, *t_parameters = _modulated_by(other.norm, text, second, block.attn)
    else:
        y, *parameters = own(image, emb=emb)
        t_y, *t_parameters = other(text, emb=text_emb)
    return y, parameters, t_y, t_parameters


@Recipe(normalization, "AdaLayerNormZeroSingle", reviewed="ebf2598c")
def ada_norm_single(module: Any, x: Tokens, emb: PerSample) -> tuple[Tensor, Tensor]:
    shift, scale, gate = module.linear(module.silu(emb)).chunk(3, 1)
    return modulated(module.norm, x, *per_sample(scale, shift)), gate


@Recipe(normalization, "AdaLayerNormContinuous", reviewed="89189a22")
def ada_norm_continuous(module: Any, x: Tokens, conditioning_embedding: PerSample) -> Tensor:
    emb = module.linear(module.silu(conditioning_embedding).to(x.dtype))
    return modulated(module.norm, x, *per_sample(*emb.chunk(2, 1)))


@Recipe(activations, "GELU", restates=["GELU.gelu"], reviewed="e1db78e4 8d786378")
def gelu_layer(module: Any, hidden_states: Floats) -> Tensor:
    return projected_gelu(module.proj, hidden_states, module.approximate)


def _has_usual_halves(both: Tensor) -> bool:
    return is_usual(both) and both.shape[-1] % 2 == 0


@Recipe(activations, "SwiGLU", reviewed="bd17a962")
def swiglu_layer(module: Any, hidden_states: Floats) -> Tensor | Declined:
    is_npu = not hidden_states.is_cuda and hidden_states.device.type == "npu"
    if is_npu or not may_skip(module.activation, nn.SiLU):
        return Declined("its activation has a hook, was replaced, or is an NPU's own")
    both = module.proj(hidden_states)
    if _has_usual_halves(both):
        return made(swiglu_of_halves, both, True)
    up, gate = both.chunk(2, -1)
    return up * F.silu(gate)


@Recipe(activations, "GEGLU", restates=["GEGLU.gelu"], reviewed="b8427506 13b79e16")
def geglu_layer(module: Any, hidden_states: Floats) -> Tensor | Declined:
    if not hidden_states.is_cuda and hidden_states.device.type == "npu":
        return Declined("its activation is an NPU's own")
    both = module.proj(hidden_states)
    if (both.requires_grad or kernel_pays(hidden_states)) and _has_usual_halves(both):
        return made(geglu_of_halves, both)
    width = both.shape[-1]
    up, gate = both.split_with_sizes((width - width // 2, width // 2), -1)  # Quicker than `chunk`.
    return up * module.gelu(gate)


def chunked(block: Any, mlp: nn.Module) -> Callable[[Tensor], Tensor]:
    """The MLP, in as many pieces as the block has been told to use."""
    if block._chunk_size is None:
        return mlp
    sizes = {"chunk_dim": block._chunk_dim, "chunk_size": block._chunk_size}
    return functools.partial(attention._chunked_feed_forward, mlp, **sizes)
