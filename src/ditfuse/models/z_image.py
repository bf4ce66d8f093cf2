"""Z-Image, and its omni mode, whose clean tokens take other parameters than its noisy ones."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_z_image as stock
from torch import Tensor

from ditfuse.models import shared
from ditfuse.models.parts.attention import attend, project_out, qkv, stream
from ditfuse.models.parts.blocks import (
    absorb,
    choice_index,
    modulated,
    per_sample,
    residual_modulated,
)
from ditfuse.ops.activation import swiglu
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual
from ditfuse.patching.recipe import Family, Recipe
from ditfuse.patching.views import reused


@Recipe(stock, "ZImageTransformerBlock", restates=["select_per_token"], reviewed="5060ae5b")
def block(
    block: Any,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor:
    index = None
    if not block.modulation:  # Multiplying by one is exact, and saves compiling three more kernels.
        scale = ff_scale = x.new_zeros(x.shape[-1])
        gate = ff_gate = x.new_ones(x.shape[-1])
    else:
        if noise_mask is None:
            (packed,) = per_sample(block.adaLN_modulation(adaln_input))
        else:
            packed = torch.cat([block.adaLN_modulation(t) for t in (adaln_noisy, adaln_clean)])
            index = choice_index(noise_mask != 1, x)
        scale, gate, ff_scale, ff_gate = packed.chunk(4, -1)
        gate, ff_gate = gate.tanh(), ff_gate.tanh()

    y = modulated(block.attention_norm1, x, scale, index=index)
    y, norm = absorb(
        block.attention_norm2, block.attention(y, attention_mask=attn_mask, freqs_cis=freqs_cis)
    )
    x, y = residual_modulated(x, y, gate, block.ffn_norm1, ff_scale, update_norm=norm, index=index)
    y, norm = absorb(block.ffn_norm2, block.feed_forward(y))
    return gated_residual(x, y, ff_gate, update_norm=norm, index=index)


@Recipe(stock, "Attention", processors=["ZSingleStreamAttnProcessor"], reviewed="cff13b34")
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: None = None,
    attention_mask: Tensor | None = None,
    freqs_cis: Tensor | None = None,
) -> Tensor:
    x, mask = hidden_states, attention_mask
    if mask is not None and mask.dim() == 2:
        mask = mask[:, None, None]
    rope = None if freqs_cis is None else reused(Rope.from_complex, (freqs_cis,))
    projections = [attn.to_q(x), attn.to_k(x), attn.to_v(x)]
    size = projections[0].shape[-1] // attn.heads
    heads = qkv(stream(projections, size, attn.norm_q, attn.norm_k, rope))
    return project_out(attn, attend(stock, attn, *heads, mask))


@Recipe(stock, "FeedForward", restates=["FeedForward._forward_silu_gating"], reviewed="c4df0ac0")
def feed_forward(module: Any, x: Tensor) -> Tensor:
    return module.w2(swiglu(module.w1(x), module.w3(x)))


FAMILY = Family(blocks=[block], parts=[attention, feed_forward, *shared.NORMS])
