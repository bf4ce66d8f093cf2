"""Krea 2: grouped heads, a sigmoid gate on the attention, and norms whose weight is 1 + w."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_krea2 as stock
from torch import Tensor

from ditfuse.models.parts.attention import (
    Tables,
    attend,
    queries_and_keys,
    real_rope,
    stream,
)
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.mlp import are_alike, swiglu_mlp
from ditfuse.models.parts.norms import norm_alone
from ditfuse.models.parts.positions import rotary_tables
from ditfuse.models.parts.projections import linears
from ditfuse.ops.activation import glu
from ditfuse.ops.layout import strided_copy
from ditfuse.ops.norm import READERS, Norm
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Recipe


def _read_norm(module: Any) -> Norm:
    return Norm("rms", module.eps, module.weight, width=module.dim, plus_one=True)


READERS[stock.__name__, "Krea2RMSNorm"] = _read_norm
norm = Recipe(stock, "Krea2RMSNorm", reviewed="c6755b9b")(norm_alone)


@Recipe(stock, "Krea2TransformerBlock", reviewed="5fe29559")
def block(
    block: Any,
    hidden_states: Tokens,
    temb: Tokens,
    image_rotary_emb: Tables,
    attention_mask: Tensor | None = None,
) -> Tensor:
    parameters = temb.unflatten(-1, (6, -1)) + block.scale_shift_table
    scale, shift, gate, ff_scale, ff_shift, ff_gate = parameters.unbind(-2)
    y = modulated(block.norm1, hidden_states, scale, shift, into=block.attn)
    y = block.attn(y, attention_mask=attention_mask, image_rotary_emb=image_rotary_emb)
    x, y = residual_modulated(
        hidden_states, y, gate, block.norm2, ff_scale, ff_shift, into=block.ff
    )
    return gated(x, block.ff(y), ff_gate)


@Recipe(stock, "Krea2TextFusionBlock", reviewed="cb8eeb84")
def text_block(block: Any, hidden_states: Tokens, attention_mask: Tensor | None = None) -> Tensor:
    y = block.attn(modulated(block.norm1, hidden_states), attention_mask=attention_mask)
    x, y = residual_modulated(hidden_states, y, None, block.norm2)
    return gated(x, block.ff(y))


@Recipe(stock, "Krea2FinalLayer", reviewed="790cf044")
def final_layer(module: Any, hidden_states: Tokens, temb: Tokens) -> Tensor:
    scale, shift = (temb + module.scale_shift_table).chunk(2, 1)
    return module.linear(modulated(module.norm, hidden_states, scale, shift))


def _for_each_head(x: Tensor, repeats: int) -> Tensor:
    """`x.repeat_interleave(repeats, 2)`."""
    if x.requires_grad:
        return x.repeat_interleave(repeats, 2)
    repeated = x.unsqueeze(3).expand(-1, -1, -1, repeats, -1)
    return strided_copy(repeated, x.new_empty(repeated.shape)).flatten(2, 3)


@Recipe(
    stock,
    "Krea2Attention",
    processors=["Krea2AttnProcessor"],
    restates=["apply_rotary_emb"],
    reviewed="bb3e9c51 b5dc6315",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> Tensor:
    x, repeats = hidden_states, attn.num_heads // attn.num_kv_heads
    *projections, gate = linears(x, attn.to_q, attn.to_k, attn.to_v, attn.to_gate)
    rope = real_rope(image_rotary_emb, x)
    q, k, v = queries_and_keys(
        stream(projections, (-1, attn.head_dim), attn.norm_q, attn.norm_k, rope)
    )
    del projections
    if repeats > 1:
        k, v = _for_each_head(k, repeats), _for_each_head(v, repeats)
    y = attend(stock, attn, q, k, v, attention_mask)
    alike = are_alike(y, gate)
    return attn.to_out[0](glu(gate, y) if alike else y * torch.sigmoid(gate))


@Recipe(stock, "Krea2SwiGLU", reviewed="296036c0")
def feed_forward(module: Any, hidden_states: Floats) -> Tensor:
    return swiglu_mlp(hidden_states, module.gate, module.up, module.down)


@Recipe(stock, "Krea2RotaryPosEmbed", restates=["get_1d_rotary_pos_embed"], reviewed="9470ca20")
def positions(module: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    return rotary_tables(stock, module, ids, ids.shape[-1])


FAMILY = Family(
    blocks=[block, text_block],
    beside=[final_layer, norm, positions],
    parts=[attention, feed_forward],
)
