"""MiniMax-H3. Video, audio and text share one stream, and each token picks its parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as stock
from torch import Tensor, nn

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Tables,
    attend,
    project,
    project_out,
    queries_and_keys,
    stream,
)
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe

_NO_INDEX = Declined("its index is not one integer for each token")


def _is_index(index: Any, x: Tensor) -> bool:
    integers = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return integers and index.shape == x.shape[1:2] and index.device == x.device


@Recipe(stock, "MiniMaxH3TransformerBlock", reviewed="c3350a86")
def block(
    block: Any,
    hidden_states: Tokens,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: Sequence[Tensor],
    attention_mask: Tensor | None = None,
) -> Tensor | Declined:
    x, index = hidden_states, adaln_indices
    if not _is_index(index, x):
        return _NO_INDEX
    shift, scale, gate, ff_shift, ff_scale, ff_gate = block.adaln_proj(temb)
    y = modulated(block.norm1, x, scale, shift, index=index, into=block.attn)
    y = block.attn(y, rotary_emb, attention_mask)
    x, y = residual_modulated(
        x, y, gate, block.norm2, ff_scale, ff_shift, index=index, into=block.ff
    )
    return gated(x, block.ff(y), ff_gate, index=index)


@Recipe(stock, "MiniMaxH3TokenRefinerBlock", reviewed="2bba07d5")
def refiner_block(block: Any, hidden_states: Tokens) -> Tensor:
    y = block.attn(modulated(block.norm1, hidden_states))
    x, y = residual_modulated(hidden_states, y, None, block.norm2)
    return gated(x, block.ff(y))


@Recipe(stock, "MiniMaxH3AdaLayerNormOut", reviewed="a0ad6d03")
def last_norm(
    module: Any, hidden_states: Tokens, temb: PerSample, timestep_indices: Tensor
) -> Tensor | Declined:
    if not _is_index(timestep_indices, hidden_states):
        return _NO_INDEX
    temb = nn.functional.silu(temb).to(stock.get_parameter_dtype(module.linear))
    shift, scale = module.linear(temb).chunk(2, -1)
    return modulated(module.norm, hidden_states, scale, shift, index=timestep_indices)


@Recipe(
    stock,
    "MiniMaxH3Attention",
    processors=["MiniMaxH3AttnProcessor"],
    restates=["_apply_rotary_emb"],
    reviewed="4460ff83 5ac2ea6b",
)
def attention(
    attn: Any, hidden_states: Tokens, rotary_emb: Tables = None, attention_mask: Any = None
) -> Tensor | Declined:
    x, rope = hidden_states, None
    if rotary_emb is not None:
        cos, sin = rotary_emb
        if cos.dim() != 2 or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
            return Declined("its rotary tables are not of a shape that the recipe knows")
        rope = Rope(cos, sin, "half", cos.shape[-1], "cast")
    projections = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else project(attn, x)
    own = stream(projections, (-1, attn.head_dim), attn.norm_q, attn.norm_k, rope)
    q, k, v = queries_and_keys(own, in_fp32=False)
    del projections, own
    if rope:
        q, k = q.contiguous(), k.contiguous()
    return project_out(attn, attend(stock, attn, q, k, v, attention_mask))


FAMILY = Family(
    blocks=[block, refiner_block],
    beside=[last_norm],
    parts=[attention, shared.swiglu_layer],
)
