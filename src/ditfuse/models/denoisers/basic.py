"""diffusers' `BasicTransformerBlock` and the resnets around it: SDXL, PixArt, DiT and others."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention as stock
from diffusers.models import attention_processor
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import project_out
from ditfuse.models.parts.blocks import gated, modulated, per_sample, residual_modulated
from ditfuse.models.parts.projections import linears
from ditfuse.models.vae import kl
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe

_NORM_TYPES = ("layer_norm", "ada_norm_zero", "ada_norm_single")


def _like(x: Tensor, branch: Tensor) -> Tensor:
    """Stock adds the stream to the branch, so their sum has the branch's layout."""
    if branch.is_contiguous() and branch.shape == x.shape:
        return x.contiguous()
    return torch.empty_like(branch + x, dtype=x.dtype).copy_(x)


@Recipe(stock, "BasicTransformerBlock", reviewed="caef3dcf")
def block(
    block: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Tensor | Declined:
    x, text, kind, options = (
        hidden_states,
        encoder_hidden_states,
        block.norm_type,
        cross_attention_kwargs or {},
    )
    if (
        kind not in _NORM_TYPES
        or block.pos_embed is not None
        or options.keys() & {"gligen", "scale"}
    ):
        return Declined("it is a variant that SDXL, PixArt and DiT do not use")
    gate = ff_shift = ff_scale = ff_gate = None
    if kind == "layer_norm":
        y = modulated(block.norm1, x)
    elif kind == "ada_norm_zero":
        y, *parameters = block.norm1(x, timestep, class_labels, hidden_dtype=x.dtype)
        gate, ff_shift, ff_scale, ff_gate = per_sample(*parameters)
    else:
        packed = block.scale_shift_table[None] + timestep.reshape(x.shape[0], 6, -1)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = packed.chunk(6, 1)
        y = modulated(block.norm1, x, scale, shift)

    context = text if block.only_cross_attention else None
    y = block.attn1(y, encoder_hidden_states=context, attention_mask=attention_mask, **options)
    if block.attn2 is not None:
        if kind == "ada_norm_single":
            x = y = gated(_like(x, y), y, gate)
        else:
            x, y = residual_modulated(_like(x, y), y, gate, block.norm2)
        mask, gate = encoder_attention_mask, None
        y = block.attn2(y, encoder_hidden_states=text, attention_mask=mask, **options)
    norm = block.norm2 if kind == "ada_norm_single" else block.norm3
    x, y = residual_modulated(_like(x, y), y, gate, norm, ff_scale, ff_shift)
    y = shared.chunked(block, block.ff)(y)
    return gated(_like(x, y), y, ff_gate)


@Recipe(attention_processor, "Attention", processors=["AttnProcessor2_0"], reviewed="20410102")
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor | Declined:
    """Stock's attention without its last pass, which divides by 1."""
    norms = (attn.spatial_norm, attn.group_norm, attn.norm_cross, attn.norm_q, attn.norm_k)
    if any(norms) or attn.residual_connection or attn.rescale_output_factor != 1:
        return Declined("")
    x, mask = hidden_states, attention_mask
    context = x if encoder_hidden_states is None else encoder_hidden_states
    batch, tokens, _ = context.shape
    if mask is not None:
        mask = attn.prepare_attention_mask(mask, tokens, batch)
        mask = mask.view(batch, attn.heads, -1, mask.shape[-1])
    projections = linears(attn, to_q=x, to_k=context, to_v=context)
    size = projections[1].shape[-1] // attn.heads
    q, k, v = [y.view(batch, -1, attn.heads, size).transpose(1, 2) for y in projections]
    y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)
    y = project_out(attn, y.reshape(batch, -1, attn.heads * size).to(q.dtype))
    return y if y.is_contiguous() else y / 1.0


FAMILY = Family(
    blocks=[block],
    beside=[kl.resnet_block, kl.upsample, kl.downsample],
    parts=[attention, shared.ada_norm_zero, *shared.ANY_MLP],
)
