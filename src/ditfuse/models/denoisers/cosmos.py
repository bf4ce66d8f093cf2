"""Cosmos, which Anima is built on. Its timestep may differ for each frame."""

from typing import Any

from diffusers.models.transformers import transformer_cosmos as stock
from torch import Tensor
from torch.compiler import is_compiling

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Tables,
    at_least_fp32,
    project_out,
    queries_and_keys,
    stream,
)
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.projections import linears
from ditfuse.ops.layout import strided_copy
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip


def _parameters(module: Any, timestep: Tensor, temb: Tensor | None, count: int) -> list[Tensor]:
    """Shift, scale, and with a `count` of 3 the gate."""
    packed = module.linear_2(module.linear_1(module.activation(timestep)))
    if temb is not None:  # Inductor would fold a plain sum into the product, and round only once.
        packed = gated(packed, temb) if is_compiling() else packed + temb
    return [p.unsqueeze(1) if p.dim() == 2 else p for p in packed.chunk(count, -1)]


@Recipe(stock, "CosmosAdaLayerNormZero", reviewed="21eab8fd")
def gated_norm(
    module: Any, hidden_states: Tokens, embedded_timestep: Floats, temb: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    shift, scale, gate = _parameters(module, embedded_timestep, temb, 3)
    return modulated(module.norm, hidden_states, scale, shift), gate


@Recipe(stock, "CosmosAdaLayerNorm", reviewed="82f4b492")
def last_norm(
    module: Any, hidden_states: Tokens, embedded_timestep: Floats, temb: Tensor | None = None
) -> Tensor:
    temb = None if temb is None else temb[..., : 2 * module.embedding_dim]
    shift, scale = _parameters(module, embedded_timestep, temb, 2)
    return modulated(module.norm, hidden_states, scale, shift)


@Recipe(stock, "CosmosTransformerBlock", reviewed="7b5ff68b")
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Any,
    embedded_timestep: Floats,
    temb: Tensor | None = None,
    image_rotary_emb: Tables = None,
    extra_pos_emb: Tensor | None = None,
    attention_mask: Any = None,
    controlnet_residual: Tensor | None = None,
    latents: Tensor | None = None,
    block_idx: int | None = None,
) -> Tensor | Declined:
    if block.before_proj is not None or block.after_proj is not None:
        return Declined("it belongs to a ControlNet")

    def add_then(norm: Any, x: Tensor, y: Tensor, gate: Tensor | None) -> tuple[Tensor, ...]:
        """The stream after a branch, and the next branch's input and gate."""
        if not may_skip(norm, stock.CosmosAdaLayerNormZero):
            return (x := gated(x, y, gate)), *norm(x, embedded_timestep, temb)
        shift, scale, next_gate = _parameters(norm, embedded_timestep, temb, 3)
        return *residual_modulated(x, y, gate, norm.norm, scale, shift), next_gate

    x = hidden_states
    if extra_pos_emb is None:
        y, gate = block.norm1(x, embedded_timestep, temb)
    else:
        x, y, gate = add_then(block.norm1, x, extra_pos_emb, None)
    x, y, gate = add_then(block.norm2, x, block.attn1(y, image_rotary_emb=image_rotary_emb), gate)
    y = block.attn2(y, encoder_hidden_states=encoder_hidden_states, attention_mask=attention_mask)
    x, y, gate = add_then(block.norm3, x, y, gate)
    x = gated(x, block.ff(y), gate)
    return x if controlnet_residual is None else x.add_(controlnet_residual)


def _head_major(x: Tensor) -> Tensor:
    """The layout in which stock's attention gets its keys and values."""
    if x.requires_grad:
        return x.transpose(1, 2).repeat_interleave(1, 3).transpose(1, 2)
    return strided_copy(x, x.new_empty(x.transpose(1, 2).shape).transpose(1, 2))


@Recipe(
    stock,
    "Attention",
    processors=["CosmosAttnProcessor2_0"],
    restates=["diffusers.models.embeddings:apply_rotary_emb"],
    reviewed="c3834010 fcf088e1",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> Tensor | Declined:
    if attn.inner_kv_dim != attn.inner_dim:
        return Declined("its keys are narrower than its queries")
    x, tables = hidden_states, image_rotary_emb
    context = x if encoder_hidden_states is None else encoder_hidden_states
    projections = linears(x, attn.to_q, attn.to_k, attn.to_v, context=context)
    rope = None if tables is None else Rope(*at_least_fp32(tables, x), "half")
    own = stream(projections, (attn.heads, -1), attn.norm_q, attn.norm_k, rope, head_major=True)
    q, k, v = queries_and_keys(own)
    del projections, own
    y = stock.dispatch_attention_fn(q, _head_major(k), _head_major(v), attn_mask=attention_mask)
    return project_out(attn, y.flatten(2, 3).type_as(q))


FAMILY = Family(
    blocks=[block],
    beside=[last_norm],
    parts=[gated_norm, attention, shared.gelu_layer, *shared.NORMS],
)
