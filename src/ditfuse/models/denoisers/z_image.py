"""Z-Image, and its omni mode, whose clean tokens take other parameters than its noisy ones."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_z_image as stock
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    attend,
    project,
    project_out,
    queries_and_keys,
    stream,
)
from ditfuse.models.parts.blocks import (
    choosing,
    gated,
    modulated,
    per_sample,
    residual_modulated,
)
from ditfuse.models.parts.mlp import swiglu_mlp
from ditfuse.models.parts.norms import absorb
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Floats, PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.memo import reused


@Recipe(stock, "ZImageTransformerBlock", restates=["select_per_token"], reviewed="5060ae5b")
def block(
    block: Any,
    x: Tokens,
    attn_mask: Tensor | None,
    freqs_cis: Tensor,
    adaln_input: PerSample | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: PerSample | None = None,
    adaln_clean: PerSample | None = None,
) -> Tensor:
    index = scale = gate = ff_scale = ff_gate = None
    if block.modulation:
        if noise_mask is None:
            (packed,) = per_sample(block.adaLN_modulation(adaln_input))
        else:
            noisy = block.adaLN_modulation(adaln_noisy)
            packed = torch.cat([noisy, block.adaLN_modulation(adaln_clean)])
        scale, gate, ff_scale, ff_gate = packed.chunk(4, -1)
        gate, ff_gate = gate.tanh(), ff_gate.tanh()
        if noise_mask is not None:
            both = scale, gate, ff_scale, ff_gate
            (scale, gate, ff_scale, ff_gate), index = choosing(noise_mask != 1, len(noisy), both)

    y = modulated(block.attention_norm1, x, scale, index=index, into=block.attention)
    y, norm = absorb(
        block.attention_norm2, block.attention(y, attention_mask=attn_mask, freqs_cis=freqs_cis)
    )
    mlp = block.feed_forward
    x, y = residual_modulated(
        x, y, gate, block.ffn_norm1, ff_scale, update_norm=norm, index=index, into=mlp
    )
    y, norm = absorb(block.ffn_norm2, mlp(y))
    return gated(x, y, ff_gate, update_norm=norm, index=index)


@Recipe(stock, "Attention", processors=["ZSingleStreamAttnProcessor"], reviewed="cff13b34 4be43831")
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: object = None,
    attention_mask: Tensor | None = None,
    freqs_cis: Tensor | None = None,
) -> Tensor | Declined:
    x, mask = hidden_states, attention_mask
    if freqs_cis is not None and not freqs_cis.is_complex():
        return Declined("its rotary table is not complex")
    if mask is not None and mask.dim() == 2:
        mask = mask[:, None, None]
    rope = None if freqs_cis is None else reused(Rope.from_complex, (freqs_cis,))
    own = stream(project(attn, x), (attn.heads, -1), attn.norm_q, attn.norm_k, rope)
    q, k, v = queries_and_keys(own)
    del own
    return project_out(attn, attend(stock, attn, q, k if k.dtype == q.dtype else k.to(q), v, mask))


@Recipe(stock, "FeedForward", restates=["FeedForward._forward_silu_gating"], reviewed="c4df0ac0")
def feed_forward(module: Any, x: Floats) -> Tensor:
    return swiglu_mlp(x, module.w1, module.w3, module.w2)


FAMILY = Family(blocks=[block], parts=[attention, feed_forward, *shared.NORMS])
