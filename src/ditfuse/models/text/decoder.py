"""The layers of decoder-only language models: Llama's, and those that add norms or options."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import activations

from ditfuse.models.parts.attention import Stream, normalised, stream
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.mlp import gated_gelu, swiglu_mlp
from ditfuse.models.parts.norms import absorb, norm_alone
from ditfuse.models.parts.projections import linears
from ditfuse.models.text.attention import attended
from ditfuse.ops.head.call import QK_NORM_ROPE, head_fields
from ditfuse.ops.norm import READERS, Norm, read_written_out
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import Reviewed, is_altered, may_skip

Reviewed(activations, "SiLUActivation", reviewed="f3f6db8c")
Reviewed(activations, "GELUTanh", reviewed="e09d2008")

_CACHE_NAMES = {"cache", "past_key_values"}


def _without_norms(attn: Any, x: Tensor) -> Stream:
    projections = linears(x, attn.q_proj, attn.k_proj, attn.v_proj)
    return stream(projections, (-1, attn.head_dim), None, None)


def _with_norms_in_turn(attn: Any, x: Tensor) -> Stream:
    heads = (-1, attn.head_dim)
    q, q_norm = absorb(attn.q_norm, torch.unflatten(attn.q_proj(x), -1, heads))
    k, k_norm = absorb(attn.k_norm, torch.unflatten(attn.k_proj(x), -1, heads))
    return Stream(q, k, torch.unflatten(attn.v_proj(x), -1, heads), q_norm, k_norm)


def _with_norms_last(attn: Any, x: Tensor) -> Stream:
    projections = linears(x, attn.q_proj, attn.k_proj, attn.v_proj)
    return stream(projections, (-1, attn.head_dim), attn.q_norm, attn.k_norm, head_major=True)


def _window(attn: Any) -> dict[str, Any]:
    return {"sliding_window": attn.sliding_window}


class Variant(NamedTuple):
    attention_reviewed: str
    layer_reviewed: str
    options: Callable[[Any], dict[str, Any]] = _window
    """What stock hands to its attention function, beside the scaling and the call's keywords."""
    heads: Callable[[Any, Tensor], Stream] = _without_norms
    is_gemma: bool = False
    """Then each branch ends in a norm too, and all norms' weights are 1 + w."""
    mlp: str = ""


_LLAMAS_LAYER = "00a76311 3d4f0d90 2e622a6e 5cd5b212 fd35c3e4 7e8a4b18"
_GEMMAS_LAYER = "43a3108e 4edb0996 b6d28a30"
_VARIANTS = {
    "Llama": Variant("3f2bff96 b5dbe58b df000151", _LLAMAS_LAYER, lambda attn: {}),
    "Mistral": Variant(
        "49e7cd09 73791010 f40986ab",
        _LLAMAS_LAYER,
        lambda attn: {"sliding_window": getattr(attn.config, "sliding_window", None)},
    ),
    "SmolLM3": Variant("1cd6570e 2bdcdb11 ced7274c", _LLAMAS_LAYER),
    "Qwen2_5_VL": Variant(
        "5345ff82 ee60795c eec8781d",
        _LLAMAS_LAYER,
        lambda attn: _window(attn) | {"position_ids": None},
        mlp="Qwen2MLP",
    ),
    "Qwen3": Variant("5163a1a2 c93c529e 166a1dfc", _LLAMAS_LAYER, heads=_with_norms_in_turn),
    "Qwen3VLText": Variant(
        "eae0fa4b 60563b81 fdb7d85e", _LLAMAS_LAYER, lambda attn: {}, _with_norms_in_turn
    ),
    "Gemma2": Variant(
        "33ff5b83 3906d7a0 b4d71628",
        _GEMMAS_LAYER,
        lambda attn: _window(attn) | {"softcap": attn.attn_logit_softcapping},
        is_gemma=True,
    ),
    "Gemma3": Variant(
        "546fee46 6dab9c78 ff080937", _GEMMAS_LAYER, heads=_with_norms_last, is_gemma=True
    ),
}
_CHECKPOINTED = Declined("it is set to checkpoint, under which stock may drop its cache")
_DEFAULTS = {"attention_mask": None, "position_ids": None}


def decoder_layer(
    layer: Any, hidden_states: Tokens, *, position_embeddings: Any, **kwargs: Any
) -> Tensor | Declined:
    if layer.training and layer.gradient_checkpointing:
        return _CHECKPOINTED
    y, kwargs = modulated(layer.input_layernorm, hidden_states), {"use_cache": False} | kwargs
    y, _ = layer.self_attn(
        hidden_states=y, position_embeddings=position_embeddings, **_DEFAULTS | kwargs
    )
    x, y = residual_modulated(hidden_states, y, None, layer.post_attention_layernorm)
    return gated(x, layer.mlp(y))


def gemmas_layer(
    layer: Any, hidden_states: Tokens, *, position_embeddings: Any, **kwargs: Any
) -> Tensor | Declined:
    if layer.training and layer.gradient_checkpointing:
        return _CHECKPOINTED
    y = modulated(layer.input_layernorm, hidden_states)
    y, _ = layer.self_attn(
        hidden_states=y, position_embeddings=position_embeddings, **_DEFAULTS | kwargs
    )
    y, norm = absorb(layer.post_attention_layernorm, y)
    before_mlp = layer.pre_feedforward_layernorm
    x, y = residual_modulated(hidden_states, y, None, before_mlp, update_norm=norm)
    y, norm = absorb(layer.post_feedforward_layernorm, layer.mlp(y))
    return gated(x, y, update_norm=norm)


def _read_gemmas_norm(module: Any) -> Norm | None:
    """It runs for each norm of each step, so it avoids `getattr` and `Norm`'s own checks."""
    own, norm = module._parameters, object.__new__(Norm)
    weight = own["weight"] if "weight" in own else module.weight  # noqa: SIM401
    norm.kind, norm.eps, norm.weight, norm.bias = "rms_by_mean", module.eps, weight, None
    norm.rounding, norm.width, norm.plus_one = "output", weight.numel(), "fp32"
    return norm if weight.ndim == 1 else None


def _is_tanh_gelu(module: Any) -> bool:
    """Its class may also spell the formula out."""
    if not may_skip(module, activations.GELUTanh) or type(module.act) is not functools.partial:
        return False
    own = module.act
    return (own.func, own.args, own.keywords) == (F.gelu, (), {"approximate": "tanh"})


def mlp(module: Any, x: Floats) -> Tensor | Declined:
    if may_skip(module.act_fn, activations.SiLUActivation):
        return swiglu_mlp(x, module.gate_proj, module.up_proj, module.down_proj)
    if _is_tanh_gelu(module.act_fn):
        return module.down_proj(gated_gelu(*linears(x, module.gate_proj, module.up_proj)))
    return Declined("its activation has a hook, or is neither SiLU nor GELU")


def _rotated(stock: Any, heads: Stream, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q and k as `[B, H, S, d]`."""
    q, k, v, q_norm, k_norm = heads[:5]
    (batch, tokens, _, size), rope = q.shape, Rope(cos, sin, "half")
    usual = cos.shape == sin.shape in ((1, tokens, size), (batch, tokens, size))
    dtype = Stream(q, k, v, q_norm, k_norm, rope).result_dtype() if usual else None
    if dtype and cos.dtype == sin.dtype:
        dtype = torch.promote_types(cos.dtype, dtype)  # Under autocast, the tables may be wider.
        q, k = QK_NORM_ROPE(head_fields(q, k, None, q_norm, k_norm, rope, dtype), (None, None))
        return q.transpose(1, 2), k.transpose(1, 2)
    q, k = normalised(q, q_norm).transpose(1, 2), normalised(k, k_norm).transpose(1, 2)
    return stock.apply_rotary_pos_emb(q, k, cos, sin)


def attention(
    stock: Any,
    cache_name: str,
    variant: Variant,
    attn: Any,
    hidden_states: Tokens,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Declined:
    cache, own = kwargs.pop(cache_name, None), vars(attn)
    if not _CACHE_NAMES.isdisjoint(kwargs):
        return Declined("its cache has the name that it has in another release")
    if any(map(is_altered, own.get("_kernel_funcs", {}).values())):
        return Declined("the kernels package has replaced its rotation")
    heads = variant.heads(attn, hidden_states)
    if own.get("use_rope", True):
        (q, k), v = _rotated(stock, heads, *position_embeddings), heads.v.transpose(1, 2)
    else:  # Some layers of SmolLM3.
        q, k, v = [x.transpose(1, 2) for x in heads[:3]]
    if cache is not None:
        more = {"kwargs": kwargs} if cache_name == "cache" else {}
        k, v = cache.update(k, v, attn.layer_idx, **more)
    dropout = attn.attention_dropout if attn.training else 0.0
    options = {"dropout": dropout, "scaling": attn.scaling} | variant.options(attn) | kwargs
    y, weights = attended(stock, attn, q, k, v, attention_mask, options)
    return attn.o_proj(y), weights


def family(stock: ModuleType, prefix: str) -> Family:
    """The recipes for the copy whose class names start with `prefix`."""
    variant, norm = _VARIANTS[prefix], f"{prefix}RMSNorm"
    parameters = inspect.signature(getattr(stock, f"{prefix}Attention").forward).parameters
    cache_name = "cache" if "cache" in parameters else "past_key_values"
    rotation = ["apply_rotary_pos_emb", "rotate_half"]
    parts = [
        Recipe(stock, f"{prefix}Attention", restates=rotation, reviewed=variant.attention_reviewed)(
            functools.partial(attention, stock, cache_name, variant)
        ),
        Recipe(stock, variant.mlp or f"{prefix}MLP", reviewed="20a4d7dc")(mlp),
    ]
    layer = Recipe(stock, f"{prefix}DecoderLayer", reviewed=variant.layer_reviewed)
    if variant.is_gemma:
        READERS[stock.__name__, norm] = _read_gemmas_norm
        alone = Recipe(stock, norm, restates=[f"{norm}._norm"], reviewed="1d28308b")
        return Family([layer(gemmas_layer), alone(norm_alone)], parts)
    READERS[stock.__name__, norm] = read_written_out
    return Family(
        [layer(decoder_layer), Recipe(stock, norm, reviewed="a09310b6")(norm_alone)], parts
    )
