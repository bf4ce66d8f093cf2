"""Qwen-Image 2.1. The prompt and the pictures to edit take the parameters of timestep 0."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_qwenimage21 as stock
from torch import Tensor, nn

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Heads,
    Stream,
    normalised,
    queries_and_keys,
    stream,
)
from ditfuse.models.parts.blocks import choosing, gated, modulated, per_sample, residual_modulated
from ditfuse.models.parts.mlp import swiglu_mlp
from ditfuse.models.parts.projections import linears
from ditfuse.ops.head.call import QKV_NORM_ROPE, head_fields
from ditfuse.ops.layout import strided_copy
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Floats, PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.memo import reused
from ditfuse.runtime.step import may_need_gradients

_SELECT = ["_select_modulation_rows"]


def _rows(
    packed: Tensor, count: int, is_target: Tensor | None
) -> tuple[Sequence[Tensor], Tensor | None]:
    """So many parameters, and each token's row of them: its sample's, or else the last."""
    if is_target is None:
        return per_sample(packed)[0].chunk(count, -1), None
    if packed.requires_grad:
        return choosing(~is_target.view(1, -1), packed.shape[0] - 1, packed.chunk(count, -1))
    own, last = reused(_numbers, (), packed.shape[0], is_target.device)
    return packed.chunk(count, -1), torch.where(is_target.view(1, -1), own, last)


def _numbers(count: int, device: torch.device) -> tuple[Tensor, ...]:
    return torch.arange(count, device=device)[:, None].split_with_sizes([count - 1, 1])


@Recipe(
    stock,
    "QwenImage21TransformerBlock",
    restates=["QwenImage21TransformerBlock._modulate", *_SELECT],
    reviewed="287a1369",
)
def block(
    block: Any,
    hidden_states: Tokens,
    modulation: PerSample,
    rotary_emb: Tensor | None = None,
    attention_mask: Any = None,
    target_token_mask: Tensor | None = None,
    layer_cache: Any = None,
    kv_cache_mode: str | None = None,
    cache_write_slice: slice | None = None,
    segments: Any = None,
    key_valid: Tensor | None = None,
) -> Tensor:
    x = hidden_states
    (scale, gate, ff_scale, ff_gate), index = _rows(modulation, 4, target_token_mask)
    y = block.attn(
        hidden_states=modulated(block.img_norm1, x, scale, index=index, into=block.attn),
        attention_mask=attention_mask,
        rotary_emb=rotary_emb,
        layer_cache=layer_cache,
        kv_cache_mode=kv_cache_mode,
        cache_write_slice=cache_write_slice,
        segments=segments,
        key_valid=key_valid,
    )
    x, y = residual_modulated(
        x, y, gate.tanh(), block.img_norm2, ff_scale, index=index, into=block.img_mlp
    )
    return gated(x, block.img_mlp(y), ff_gate.tanh(), index=index, clip=True)


@Recipe(stock, "QwenImage21AdaLayerNormContinuous", restates=_SELECT, reviewed="920f127b")
def last_norm(
    module: Any,
    hidden_states: Tokens,
    conditioning_embedding: PerSample,
    target_token_mask: Tensor | None = None,
) -> Tensor:
    scale = module.linear(module.silu(conditioning_embedding).to(hidden_states.dtype))
    (scale,), index = _rows(scale, 1, target_token_mask)
    return modulated(module.norm, hidden_states, scale, index=index)


@Recipe(stock, "QwenImage21SwiGLUFeedForward", reviewed="de012ccd")
def feed_forward(module: Any, hidden_states: Floats) -> Tensor | Declined:
    if not may_skip(module.activation_fn, nn.SiLU):
        return Declined("its SiLU has a hook or was replaced")
    return swiglu_mlp(hidden_states, module.gate_layer, module.proj, module.out)


def _after_cache(own: Stream, cached_k: Tensor, cached_v: Tensor) -> Heads:
    """k and v are written straight to their place behind the cached ones."""
    q, k, v, q_norm, k_norm, rope, _ = own
    (batch, tokens, *heads), known = k.shape, cached_k.shape[1]
    alike = all(
        (x.shape, x.dtype) == ((batch, known, *heads), k.dtype) for x in (cached_k, cached_v)
    )
    if may_need_gradients() or not (alike and k.shape == v.shape and own.result_dtype() == k.dtype):
        q, k, v = queries_and_keys(own)
        return q, torch.cat([cached_k, k], 1), torch.cat([cached_v, v], 1)
    all_k, all_v = (k.new_empty(batch, known + tokens, *heads) for _ in range(2))
    (old_k, new_k), (old_v, new_v) = (
        x.split_with_sizes((known, tokens), 1) for x in (all_k, all_v)
    )
    strided_copy(cached_k, old_k), strided_copy(cached_v, old_v)
    call = head_fields(q, k, v, q_norm, k_norm, rope)
    return QKV_NORM_ROPE(call, (None, new_k, new_v))[0], all_k, all_v


@Recipe(
    stock,
    "QwenImage21Attention",
    method="_qwenimage21_prepare_qkv",
    restates=["apply_rotary_emb_qwen"],
    reviewed="0d58bc2c ec17d48c fbc8b309",
)
def heads(
    attn: Any,
    hidden_states: Tokens,
    rotary_emb: Tensor | None,
    layer_cache: Any,
    kv_cache_mode: str | None,
    cache_write_slice: slice | None,
) -> tuple[Tensor, Tensor, Tensor, int] | Declined:
    """Both of stock's processors get their q, k and v from this function."""
    if rotary_emb is not None and not (rotary_emb.is_complex() and rotary_emb.dim() == 2):
        return Declined("its rotary table is not complex")
    rope = None if rotary_emb is None else reused(Rope.from_complex, (rotary_emb,))
    x, size = hidden_states, (-1, attn.inner_dim // attn.heads)
    own = stream(linears(x, attn.to_q, attn.to_k, attn.to_v), size, attn.norm_q, attn.norm_k, rope)
    for norm in (own.q_norm, own.k_norm):  # Stock rounds their results at once.
        if norm and norm.rounding == "fp32" and own.q.dtype == own.k.dtype == own.v.dtype:
            norm.rounding = "output"
    if own.result_dtype() != own.v.dtype:
        q, k = normalised(own.q, own.q_norm), normalised(own.k, own.k_norm)
        own = Stream(q.to(own.v.dtype), k.to(own.v.dtype), own.v, None, None, rope)
    if layer_cache is not None and kv_cache_mode == "cached":
        q, k, v = _after_cache(own, *layer_cache.get())
    else:
        q, k, v = queries_and_keys(own)
    if layer_cache is not None and kv_cache_mode == "extract" and cache_write_slice is not None:
        layer_cache.store(k[:, cache_write_slice].clone(), v[:, cache_write_slice].clone())
    return q, k, v, q.shape[1]


FAMILY = Family(
    blocks=[block],
    beside=[last_norm],
    parts=[heads, feed_forward, *shared.NORMS],
)
