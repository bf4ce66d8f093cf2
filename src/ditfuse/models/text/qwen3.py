"""The decoder layers of Qwen3, of which Qwen3-VL's language model has a copy."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import activations

from ditfuse.models.parts.attention import Stream, normalised
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.mlp import gated_silu
from ditfuse.models.parts.norms import absorb, norm_alone
from ditfuse.models.parts.projections import linears
from ditfuse.ops.head.call import QK_NORM_ROPE, head_fields
from ditfuse.ops.norm import READERS, read_written_out
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.record import real
from ditfuse.patching.skipping import Reviewed, is_altered, may_skip

Reviewed(activations, "SiLUActivation", reviewed="f3f6db8c")

_CACHE_NAMES = {"cache", "past_key_values"}
_ATTENTIONS = {
    "Qwen3": (("scaling", "sliding_window"), "5163a1a2 c93c529e 166a1dfc"),
    "Qwen3VLText": (("scaling",), "eae0fa4b 60563b81 fdb7d85e"),
}
_DEFAULTS = {"attention_mask": None, "position_ids": None, "use_cache": False}


def decoder_layer(
    layer: Any, hidden_states: Tokens, *, position_embeddings: Any, **kwargs: Any
) -> Tensor:
    y = modulated(layer.input_layernorm, hidden_states)
    y, _ = layer.self_attn(
        hidden_states=y, position_embeddings=position_embeddings, **_DEFAULTS | kwargs
    )
    x, y = residual_modulated(hidden_states, y, None, layer.post_attention_layernorm)
    return gated(x, layer.mlp(y))


def mlp(module: Any, x: Floats) -> Tensor | Declined:
    if not may_skip(module.act_fn, activations.SiLUActivation):
        return Declined("its activation has a hook, or is not SiLU")
    return module.down_proj(gated_silu(*linears(x, module.gate_proj, module.up_proj)))


def _rotated_heads(stock: Any, attn: Any, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """q, k and v as `[B, H, S, d]`."""
    heads, rope = (-1, attn.head_dim), Rope(cos, sin, "half")
    q, q_norm = absorb(attn.q_norm, torch.unflatten(attn.q_proj(x), -1, heads))
    k, k_norm = absorb(attn.k_norm, torch.unflatten(attn.k_proj(x), -1, heads))
    v = torch.unflatten(attn.v_proj(x), -1, heads)
    batch, tokens, _, size = q.shape
    usual = cos.shape == sin.shape in ((1, tokens, size), (batch, tokens, size))
    dtype = Stream(q, k, v, q_norm, k_norm, rope).result_dtype() if usual else None
    if dtype and cos.dtype == sin.dtype:
        dtype = torch.promote_types(cos.dtype, dtype)  # Under autocast, the tables may be wider.
        call = head_fields(q, k, None, q_norm, k_norm, rope, dtype)
        return [y.transpose(1, 2) for y in (*QK_NORM_ROPE(call, (None, None)), v)]
    q, k = normalised(q, q_norm).transpose(1, 2), normalised(k, k_norm).transpose(1, 2)
    return [*stock.apply_rotary_pos_emb(q, k, cos, sin), v.transpose(1, 2)]


def attention(
    stock: Any,
    cache_name: str,
    options: tuple[str, ...],
    attn: Any,
    hidden_states: Tokens,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Declined:
    """`options` are the attributes that stock hands to its attention function."""
    cache = kwargs.pop(cache_name, None)
    if not _CACHE_NAMES.isdisjoint(kwargs):
        return Declined("its cache has the name that it has in another release")
    if any(map(is_altered, vars(attn).get("_kernel_funcs", {}).values())):
        return Declined("the kernels package has replaced its rotation")
    q, k, v = _rotated_heads(stock, attn, hidden_states, *position_embeddings)
    if cache is not None:
        more = {"kwargs": kwargs} if cache_name == "cache" else {}
        k, v = cache.update(k, v, attn.layer_idx, **more)
    attend = stock.ALL_ATTENTION_FUNCTIONS.get_interface(
        attn.config._attn_implementation, stock.eager_attention_forward
    )
    dropout = attn.attention_dropout if attn.training else 0.0
    own = {name: getattr(attn, name) for name in options}
    y, weights = attend(real(attn), q, k, v, attention_mask, dropout=dropout, **own, **kwargs)
    return attn.o_proj(y.reshape(*hidden_states.shape[:-1], -1).contiguous()), weights


def family(stock: ModuleType, prefix: str) -> Family:
    """The recipes for the copy whose class names start with `prefix`."""
    options, attention_reviewed = _ATTENTIONS[prefix]
    READERS[stock.__name__, f"{prefix}RMSNorm"] = read_written_out
    parameters = inspect.signature(getattr(stock, f"{prefix}Attention").forward).parameters
    cache_name = "cache" if "cache" in parameters else "past_key_values"
    rotation = ["apply_rotary_pos_emb", "rotate_half"]
    parts = [
        Recipe(stock, f"{prefix}Attention", restates=rotation, reviewed=attention_reviewed)(
            functools.partial(attention, stock, cache_name, options)
        ),
        Recipe(stock, f"{prefix}MLP", reviewed="20a4d7dc")(mlp),
    ]
    blocks = [
        Recipe(stock, f"{prefix}DecoderLayer", reviewed="00a76311 3d4f0d90 2e622a6e 5cd5b212")(
            decoder_layer
        ),
        Recipe(stock, f"{prefix}RMSNorm", reviewed="a09310b6")(norm_alone),
    ]
    return Family(blocks, parts)
