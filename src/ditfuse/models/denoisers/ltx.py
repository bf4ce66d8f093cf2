"""LTX-Video."""

from typing import Any

from diffusers.models.transformers import transformer_ltx as stock
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Stream,
    Tables,
    across_heads,
    at_least_fp32,
    attend,
    mask_by_head,
    project_out,
    queries_and_keys,
)
from ditfuse.models.parts.blocks import Tabled, gated, modulated, residual_modulated
from ditfuse.models.parts.projections import linears
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe

_PARAMETERS = ("shift", "scale", "gate", "mlp_shift", "mlp_scale", "mlp_gate")


@Recipe(stock, "LTXVideoTransformerBlock", reviewed="f5dc9985")
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tensor,
    temb: Tokens,
    image_rotary_emb: Tables = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor | Declined:
    x, table = hidden_states, block.scale_shift_table.to(temb.device)
    if table.shape[0] != len(_PARAMETERS):
        return Declined("its parameters are not six sets")
    values = temb.reshape(x.shape[0], temb.shape[1], len(_PARAMETERS), -1)
    take = Tabled(values, table, _PARAMETERS)

    y = modulated(block.norm1, x, into=block.attn1, **take(shift="shift", scale="scale"))
    y = block.attn1(hidden_states=y, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb)
    x = gated(x, y, **take(gate="gate"))
    y = block.attn2(
        x,
        encoder_hidden_states=encoder_hidden_states,
        image_rotary_emb=None,
        attention_mask=encoder_attention_mask,
    )
    for_mlp = take(shift="mlp_shift", scale="mlp_scale")
    x, y = residual_modulated(x, y, None, block.norm2, into=block.ff, **for_mlp)
    return gated(x, block.ff(y), **take(gate="mlp_gate"))


@Recipe(
    stock,
    "LTXAttention",
    processors=["LTXVideoAttnProcessor"],
    restates=["apply_rotary_emb"],
    reviewed="4c6f1316 dcf4a817",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> Tensor | Declined:
    x, tables, heads = hidden_states, image_rotary_emb, (attn.heads, -1)
    if tables is not None and not (tables[0].ndim == 3 and tables[0].shape == tables[1].shape):
        return Declined("its rotary tables are not of a shape that the recipe knows")
    context = x if encoder_hidden_states is None else encoder_hidden_states
    mask = mask_by_head(attn, attention_mask, context)
    q, k, v = linears(x, attn.to_q, attn.to_k, attn.to_v, context=context)
    v = v.unflatten(2, heads)
    if tables is None:
        q = modulated(attn.norm_q, q).unflatten(2, heads)
        k = modulated(attn.norm_k, k).unflatten(2, heads)
    else:
        q, q_norm = across_heads(attn.norm_q, q, attn.heads)
        k, k_norm = across_heads(attn.norm_k, k, attn.heads)
        cos, sin = at_least_fp32(tables, q)
        rope = Rope(cos.unflatten(2, heads), sin.unflatten(2, heads))
        q, k, v = queries_and_keys(Stream(q, k, v, q_norm, k_norm, rope))
    return project_out(attn, attend(stock, attn, q, k, v, mask))


FAMILY = Family(blocks=[block], parts=[attention, shared.gelu_layer, *shared.NORMS])
