"""CogVideoX: text and video share their weights, and only the video's tokens are rotated."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention_processor, embeddings, normalization
from diffusers.models.transformers import cogvideox_transformer_3d as stock
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Stream,
    Tables,
    apart,
    mask_by_head,
    project,
    project_out,
    real_rope,
    stream,
)
from ditfuse.models.parts.blocks import gated, modulated, per_sample
from ditfuse.ops.head.call import QK_NORM_ROPE, head_fields
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.step import may_need_gradients


@Recipe(stock, "CogVideoXBlock", reviewed="03e3fe97")
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    image_rotary_emb: Tables = None,
    attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    x, text, words = hidden_states, encoder_hidden_states, encoder_hidden_states.shape[1]
    y, t_y, gate, t_gate = block.norm1(x, text, temb)
    options = {"image_rotary_emb": image_rotary_emb, **(attention_kwargs or {})}
    y, t_y = block.attn1(hidden_states=y, encoder_hidden_states=t_y, **options)
    x, text = gated(x, y, gate), gated(text, t_y, t_gate)
    y, t_y, gate, t_gate = block.norm2(x, text, temb)
    y = torch.cat([t_y, y], 1)
    y = block.ff(y)
    return gated(x, y[:, words:], gate), gated(text, y[:, :words], t_gate)


@Recipe(normalization, "CogVideoXLayerNormZero", reviewed="a8bbd639")
def norms(
    module: Any, hidden_states: Tokens, encoder_hidden_states: Tokens, temb: PerSample
) -> tuple[Tensor, ...]:
    shift, scale, gate, t_shift, t_scale, t_gate = module.linear(module.silu(temb)).chunk(6, 1)
    y = modulated(module.norm, hidden_states, *per_sample(scale, shift))
    t_y = modulated(module.norm, encoder_hidden_states, *per_sample(t_scale, t_shift))
    return y, t_y, gate[:, None], t_gate[:, None]


def _queries_and_keys(attn: Any, heads: Stream, words: int, tables: Tables) -> list[Tensor]:
    """As `[B, H, S, d]`, the order in memory in which stock's norms leave them."""
    q, k, v, q_norm, k_norm = heads[:5]
    video = Stream(q[:, words:], k[:, words:], v, q_norm, k_norm, real_rope(tables, q))
    dtype = video.result_dtype() if q_norm and k_norm else None
    if not (dtype and q_norm and k_norm and q_norm.kind == k_norm.kind == "layer"):
        q = attn.norm_q(q.transpose(1, 2)) if q_norm else q.transpose(1, 2)
        k = attn.norm_k(k.transpose(1, 2)) if k_norm else k.transpose(1, 2)
        for x in () if tables is None else (q, k):
            x[:, :, words:] = embeddings.apply_rotary_emb(x[:, :, words:], tables)
        return [q, k]
    results = [x.new_empty(x.transpose(1, 2).shape, dtype=dtype) for x in (q, k)]
    text_outs, video_outs = zip(*(apart(y.transpose(1, 2), words) for y in results))
    QK_NORM_ROPE(
        head_fields(q[:, :words], k[:, :words], None, q_norm, k_norm, None, dtype), text_outs
    )
    QK_NORM_ROPE(head_fields(*video[:2], None, q_norm, k_norm, video.rope, dtype), video_outs)
    return results


@Recipe(
    attention_processor,
    "Attention",
    processors=["CogVideoXAttnProcessor2_0"],
    restates=["diffusers.models.embeddings:apply_rotary_emb"],
    reviewed="442eae07 3186fcf9",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    *,
    image_rotary_emb: Tables = None,
) -> tuple[Tensor, Tensor] | Declined:
    if may_need_gradients():  # Stock rotates in place, which has a gradient of its own.
        return Declined(NEEDED)
    if attn.is_cross_attention or (image_rotary_emb and image_rotary_emb[0].ndim != 2):
        return Declined("it is a variant that CogVideoX does not use")
    words, x = encoder_hidden_states.shape[1], torch.cat([encoder_hidden_states, hidden_states], 1)
    mask = mask_by_head(attn, attention_mask, x)
    heads = stream(project(attn, x), (attn.heads, -1), attn.norm_q, attn.norm_k, head_major=True)
    (q, k), v = _queries_and_keys(attn, heads, words, image_rotary_emb), heads.v.transpose(1, 2)
    del heads
    y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=False)
    y = y.transpose(1, 2).flatten(2)
    text, video = apart(project_out(attn, y), words)
    return video, text


FAMILY = Family(blocks=[block], parts=[norms, attention, shared.gelu_layer])
