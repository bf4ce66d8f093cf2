"""FLUX.2, klein and dev."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_flux2 as stock
from torch import Tensor, nn

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    PROJECTIONS,
    Tables,
    apart,
    attend,
    flux_heads,
    project_out,
    queries_and_keys,
    real_rope,
    stream,
)
from ditfuse.models.parts.blocks import (
    gated,
    joined,
    modulated,
    per_sample,
    residual_modulated,
)
from ditfuse.models.parts.mlp import beside, is_usual, swiglu_of_halves, taking_swiglu
from ditfuse.models.parts.positions import rotary_tables
from ditfuse.models.parts.remaking import made
from ditfuse.ops.activation import swiglu
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.copies import name_of
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe, note_called
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.memo import reused


def _triples(packed: Tensor, sets: int = 1) -> tuple[Tensor, ...]:
    """Sets of shift, scale and gate. All blocks of a kind are given the same ones."""
    return per_sample(packed)[0].chunk(3 * sets, -1)


def _both_streams(image: Tensor, text: Tensor) -> list[tuple[Tensor, ...]]:
    return [_triples(image, 2), _triples(text, 2)]


@Recipe(stock, "Flux2TransformerBlock", restates=["Flux2Modulation.split"], reviewed="4f9501be")
def double_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb_mod_img: Floats,
    temb_mod_txt: Floats,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    parameters, t_parameters = reused(_both_streams, (temb_mod_img, temb_mod_txt))
    shift, scale, gate, ff_shift, ff_scale, ff_gate = parameters
    t_shift, t_scale, t_gate, t_ff_shift, t_ff_scale, t_ff_gate = t_parameters

    y, t_y = block.attn(
        hidden_states=modulated(block.norm1, image, scale, shift, into=block.attn),
        encoder_hidden_states=modulated(
            block.norm1_context, text, t_scale, t_shift, into=block.attn
        ),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image, y = residual_modulated(image, y, gate, block.norm2, ff_scale, ff_shift, into=block.ff)
    image = gated(image, block.ff(y), ff_gate)
    text, t_y = residual_modulated(
        text, t_y, t_gate, block.norm2_context, t_ff_scale, t_ff_shift, into=block.ff_context
    )
    text = gated(text, block.ff_context(t_y), t_ff_gate, clip=True)
    return text, image


@Recipe(
    stock, "Flux2SingleTransformerBlock", restates=["Flux2Modulation.split"], reviewed="cef06214"
)
def single_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None,
    temb_mod: Floats,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    x = hidden_states
    if encoder_hidden_states is not None:
        x, text_seq_len = joined(encoder_hidden_states, x), encoder_hidden_states.shape[1]
    shift, scale, gate = reused(_triples, (temb_mod,))

    y = modulated(block.norm, x, scale, shift, into=block.attn)
    y = block.attn(
        hidden_states=y, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
    )
    x = gated(x, y, gate, clip=True)
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def _attend(
    attn: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    cache: Any,
    mode: str | None,
    text: int,
    references: int,
) -> Tensor:
    """Attention, through klein's cache of reference tokens if the processor has one."""
    if "KV" in name_of(attn.processor):
        options = {"backend": attn.processor._attention_backend}
        if mode == "extract" and references > 0:
            if cache is not None:
                cache.store(*(x[:, text : text + references].clone() for x in (k, v)))
            y = stock._flux2_kv_causal_attention(q, k, v, text, references, **options)
            return y.flatten(2, 3).to(q.dtype)
        if mode == "cached" and cache is not None:
            y = stock._flux2_kv_causal_attention(q, k, v, text, 0, kv_cache=cache, **options)
            return y.flatten(2, 3).to(q.dtype)
    return attend(stock, attn, q, k, v, mask)


@Recipe(
    stock,
    "Flux2Attention",
    processors=["Flux2AttnProcessor", "Flux2KVAttnProcessor"],
    restates=["apply_rotary_emb", *PROJECTIONS],
    reviewed="a400a4ea 156497bb",
)
def joint_attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
    *,
    kv_cache: Any = None,
    kv_cache_mode: str | None = None,
    num_ref_tokens: int = 0,
) -> tuple[Tensor, Tensor] | Declined:
    if attn.added_kv_proj_dim is None:
        return Declined("it has text, but no projections for it")
    text = encoder_hidden_states.shape[1]
    heads = flux_heads(stock, attn, hidden_states, encoder_hidden_states, image_rotary_emb)
    y = _attend(attn, *heads, attention_mask, kv_cache, kv_cache_mode, text, num_ref_tokens)
    text_y, y = apart(y, text)
    text_y = attn.to_add_out(text_y)
    return project_out(attn, y), text_y


@Recipe(
    stock,
    "Flux2ParallelSelfAttention",
    processors=["Flux2ParallelSelfAttnProcessor", "Flux2KVParallelSelfAttnProcessor"],
    restates=["apply_rotary_emb"],
    reviewed="1572bbd8 4256878b",
)
def attention_and_mlp(
    attn: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
    *,
    kv_cache: Any = None,
    kv_cache_mode: str | None = None,
    num_txt_tokens: int = 0,
    num_ref_tokens: int = 0,
) -> Tensor:
    x = attn.to_qkv_mlp_proj(hidden_states)
    full_width = 3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor
    width = x.shape[-1] * attn.inner_dim // full_width  # Less under tensor parallelism.
    *projections, mlp = x.split_with_sizes([width, width, width, x.shape[-1] - 3 * width], -1)

    rope = real_rope(image_rotary_emb, x)
    heads = queries_and_keys(
        stream(projections, (-1, attn.head_dim), attn.norm_q, attn.norm_k, rope)
    )
    y = _attend(
        attn, *heads, attention_mask, kv_cache, kv_cache_mode, num_txt_tokens, num_ref_tokens
    )
    del heads

    if _is_plain_swiglu(activation := attn.mlp_act_fn):
        if (result := taking_swiglu(attn.to_out, mlp, before=y)) is not None:
            return result
        both = beside(y, swiglu_of_halves, mlp, False)
    else:
        note_called(activation)
        both = torch.cat([y, activation(mlp)], -1)
    del x, projections, mlp, y
    return attn.to_out(both)


def _has_plain_silu(module: Any) -> bool:
    return may_skip(silu := module.gate_fn, nn.SiLU) and not silu.inplace


def _is_plain_swiglu(module: Any) -> bool:
    return may_skip(module, stock.Flux2SwiGLU) and _has_plain_silu(module)


@Recipe(stock, "Flux2FeedForward", reviewed="36afa569")
def feed_forward(module: Any, x: Floats) -> Tensor:
    x = module.linear_in(x)
    if _is_plain_swiglu(module.act_fn) and (y := taking_swiglu(module.linear_out, x)) is not None:
        return y
    x = module.act_fn(x)
    return module.linear_out(x)


@Recipe(stock, "Flux2SwiGLU", restates=["torch.nn:SiLU.forward"], reviewed="6b4de512")
def activation(module: Any, x: Floats) -> Tensor | Declined:
    if not _has_plain_silu(module):
        return Declined("its SiLU has a hook or was replaced")
    return made(swiglu, x) if is_usual(x) else Declined("its input is transposed")


@Recipe(stock, "Flux2PosEmbed", restates=["get_1d_rotary_pos_embed"], reviewed="e2d43a93")
def positions(module: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    return rotary_tables(stock, module, ids, len(module.axes_dim))


FAMILY = Family(
    blocks=[double_block, single_block],
    beside=[positions, shared.ada_norm_continuous],
    parts=[joint_attention, attention_and_mlp, feed_forward, activation, *shared.NORMS],
)
