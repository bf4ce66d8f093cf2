"""FLUX.3. Attention and the MLP read the same input, and every token has its own parameters."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_flux3 as stock
from torch import Tensor, nn

from ditfuse.models.parts.attention import (
    PROJECTIONS,
    Stream,
    Tables,
    attend,
    project,
    project_out,
    real_rope,
    rotated,
)
from ditfuse.models.parts.blocks import gated, modulated
from ditfuse.models.parts.mlp import is_usual
from ditfuse.models.parts.norms import fusable, upcasting
from ditfuse.models.parts.positions import rotary_tables
from ditfuse.models.parts.remaking import made
from ditfuse.ops.activation import swiglu
from ditfuse.ops.head.call import QK_NORM_ROPE, head_fields
from ditfuse.ops.norm import normalised_dtype
from ditfuse.ops.row.modulate import modulate
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.step import may_need_gradients


@Recipe(stock, "Flux3ModeTransformerBlock", reviewed="11dd142d")
def mode_block(
    block: Any, hidden_states: Tokens, temb_mod: Floats, image_rotary_emb: Tables
) -> Tensor:
    shift, scale, gate = temb_mod.chunk(3, -1)
    y = modulated(block.norm, hidden_states, scale, shift, into=block.attn)
    attended = block.attn(hidden_states=y, image_rotary_emb=image_rotary_emb)
    return gated(hidden_states, attended, gate, parallel=block.ff(y))


def _side_by_side(module: nn.Module, text: list[Tensor], image: list[Tensor]) -> Tensor:
    """Each stream is given with its scale and shift. Both are modulated into one buffer."""
    (batch, tokens, width), more, dtype = text[0].shape, image[0].shape[1], text[0].dtype
    shapes = [(batch, tokens, width)] * 3 + [(batch, more, width)] * 3
    usual = [(x.shape, x.dtype) for x in text + image] == [*zip(shapes, [dtype] * 6)]
    if usual and not may_need_gradients() and (norm := fusable(module, text[0])):
        dtype = torch.promote_types(dtype, normalised_dtype(dtype, norm))
        both = text[0].new_empty(batch, tokens + more, width, dtype=dtype)
        for operands, out in zip((text, image), both.split_with_sizes((tokens, more), 1)):
            modulate(*operands, norm=norm, out=out, out_dtype=dtype)
        return both
    image_y = modulated(module, *image)
    return torch.cat([modulated(module, *text), image_y], 1)


@Recipe(stock, "Flux3SingleTransformerBlock", reviewed="0bf1a31e")
def single_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb_mod: Floats,
    temb_mod_context: Floats,
    image_rotary_emb: Tables,
) -> tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    shift, scale, gate = temb_mod.chunk(3, -1)
    t_shift, t_scale, t_gate = temb_mod_context.chunk(3, -1)
    y = _side_by_side(block.norm, [text, t_scale, t_shift], [image, scale, shift])
    lengths = text.shape[1], image.shape[1]
    attended = block.attn(hidden_states=y, image_rotary_emb=image_rotary_emb)
    t_ff, ff = block.ff(y).split_with_sizes(lengths, 1)
    t_y, y = attended.split_with_sizes(lengths, 1)
    return gated(text, t_y, t_gate, parallel=t_ff), gated(image, y, gate, parallel=ff)


@Recipe(stock, "Flux3AdaLayerNorm", reviewed="5034c928")
def last_norm(module: Any, hidden_states: Tokens, temb: Floats) -> Tensor:
    return modulated(module.norm, hidden_states, *module.linear(module.act_fn(temb)).chunk(2, -1))


@Recipe(
    stock,
    "Flux3Attention",
    processors=["Flux3AttnProcessor"],
    restates=["apply_rotary_emb", *PROJECTIONS],
    reviewed="121c517e cff49735",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> Tensor:
    if attn.fused_projections:
        projections = stock._get_qkv_projections(attn, hidden_states)
    else:
        projections = project(attn, hidden_states)
    q, k, v = map(torch.unflatten, projections, (-1,) * 3, ((attn.heads, -1),) * 3)
    rope = real_rope(image_rotary_emb, q)
    q_norm, k_norm = upcasting(attn.norm_q, q, "fp32"), upcasting(attn.norm_k, k, "fp32")
    if (
        q_norm
        and k_norm
        and q.dtype == v.dtype
        and Stream(q, k, v, q_norm, k_norm, rope).result_dtype()
    ):
        q, k = QK_NORM_ROPE(head_fields(q, k, None, q_norm, k_norm, rope), (None, None))
    else:
        q, k = attn.norm_q(q.float()), attn.norm_k(k.float())
        q, k = (rotated(x, None, rope).to(v.dtype) for x in (q, k))
    del projections
    return project_out(attn, attend(stock, attn, q, k, v, attention_mask))


@Recipe(stock, "Flux3SwiGLU", reviewed="631bdc0f")
def activation(module: Any, x: Floats) -> Tensor | Declined:
    if not may_skip(module.gate_fn, nn.SiLU) or module.gate_fn.inplace:
        return Declined("its SiLU has a hook or was replaced")
    return made(swiglu, x) if is_usual(x) else Declined("its input is transposed")


@Recipe(stock, "Flux3FeedForward", reviewed="36afa569")
def feed_forward(module: Any, x: Floats) -> Tensor:
    x, act = module.linear_in(x), module.act_fn
    y = activation.fused(act, x) if may_skip(act, stock.Flux3SwiGLU) else None
    return module.linear_out(y if isinstance(y, Tensor) else act(x))


@Recipe(stock, "Flux3PosEmbed", restates=["get_1d_rotary_pos_embed"], reviewed="e2d43a93")
def positions(module: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    return rotary_tables(stock, module, ids, len(module.axes_dim))


FAMILY = Family(
    blocks=[mode_block, single_block],
    beside=[last_norm, positions],
    parts=[attention, activation, feed_forward],
)
