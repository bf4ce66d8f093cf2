"""Sana. Its linear attention is its own processor's."""

from typing import Any

import torch
from diffusers.models.transformers import sana_transformer as stock
from torch import Tensor, nn

from ditfuse.models.denoisers import basic
from ditfuse.models.parts import shared
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.mlp import gated_silu
from ditfuse.patching.arguments import Maps, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip


@Recipe(stock, "SanaTransformerBlock", reviewed="0e80ce10")
def block(
    block: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None,
    encoder_hidden_states: Tensor | None,
    encoder_attention_mask: Tensor | None,
    timestep: Tensor,
    height: int,
    width: int,
) -> Tensor:
    x = hidden_states
    packed = block.scale_shift_table[None] + timestep.reshape(x.shape[0], 6, -1)
    shift, scale, gate, ff_shift, ff_scale, ff_gate = packed.chunk(6, 1)
    x = gated(x, block.attn1(modulated(block.norm1, x, scale, shift).to(x.dtype)), gate)
    y = block.attn2(
        x, encoder_hidden_states=encoder_hidden_states, attention_mask=encoder_attention_mask
    )
    # Stock adds the stream to this branch, so their sum has the branch's layout.
    x, y = residual_modulated(y, x, None, block.norm2, ff_scale, ff_shift)
    y = block.ff(y.unflatten(1, (height, width)).permute(0, 3, 1, 2))
    return gated(x, y.flatten(2, 3).permute(0, 2, 1), ff_gate)


@Recipe(stock, "Attention", processors=["SanaLinearAttnProcessor2_0"], reviewed="7184bdec")
def linear_attention(attn: Any, hidden_states: Tokens) -> Tensor:
    """Stock's forward would inspect its processor's signature, which takes long."""
    return attn.processor(attn, hidden_states)


@Recipe(stock, "Attention", processors=["SanaAttnProcessor2_0"], reviewed="34a85825")
def cross_attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    operands = attn, hidden_states, encoder_hidden_states, attention_mask
    y = basic.attention.fused(*operands)
    return attn.processor(*operands) if isinstance(y, Declined) else y


@Recipe(stock, "GLUMBConv", reviewed="0ce0ec67")
def gated_convolutions(module: Any, hidden_states: Maps) -> Tensor | Declined:
    if module.residual_connection or module.norm_type == "rms_norm":
        return Declined("it is a variant that Sana's denoiser does not use")
    if not may_skip(module.nonlinearity, nn.SiLU):
        return Declined("its activation has a hook, or was replaced")
    y = module.conv_depth(module.nonlinearity(module.conv_inverted(hidden_states)))
    if y.is_contiguous(memory_format=torch.channels_last) and min(y.shape[1:]) > 2:
        up, gate = y.permute(0, 2, 3, 1).chunk(2, -1)
        return module.conv_point(gated_silu(gate, up).permute(0, 3, 1, 2))
    up, gate = y.chunk(2, 1)
    return module.conv_point(up * module.nonlinearity(gate))


FAMILY = Family(
    blocks=[block], parts=[linear_attention, cross_attention, gated_convolutions, *shared.NORMS]
)
