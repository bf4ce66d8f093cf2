"""Wan 2.1 and 2.2: text and image to video, with a timestep for each sample or each token."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Stream,
    Tables,
    across_heads,
    attend,
    project_out,
    queries_and_keys,
)
from ditfuse.models.parts.blocks import (
    Tabled,
    gated,
    modulated,
    residual_modulated,
)
from ditfuse.models.parts.projections import linears
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Axes, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.memo import reused

_TEXT_TOKENS = 512  # Any context before these is the image's.
_PARAMETERS = ("shift", "scale", "gate", "mlp_shift", "mlp_scale", "mlp_gate")


@Recipe(stock, "WanTransformerBlock", reviewed="17ee444e")
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tensor,
    temb: Annotated[Tensor, Axes(3, 4)],
    rotary_emb: Sequence[Tensor],
) -> Tensor | Declined:
    declined = unknown_parameters(block, temb)
    return declined or through_block(block, hidden_states, encoder_hidden_states, temb, rotary_emb)


def unknown_parameters(block: Any, temb: Tensor) -> Declined | None:
    if temb.shape[-2] != len(_PARAMETERS) or block.scale_shift_table.dtype == torch.float64:
        return Declined("its parameters are not six sets of a kernel's dtype")
    return None


def through_block(
    block: Any,
    x: Tensor,
    text: Tensor,
    temb: Tensor,
    rotary_emb: Sequence[Tensor],
    mask: Tensor | None = None,
) -> Tensor:
    table = block.scale_shift_table[0].to(temb.device, torch.float32)
    take = Tabled(temb if temb.dim() == 4 else temb[:, None], table, _PARAMETERS)

    y = modulated(
        block.norm1, x, upcast=True, into=block.attn1, **take(shift="shift", scale="scale")
    )
    y = block.attn1(y, None, mask, rotary_emb)
    if may_skip(block.norm2, nn.Identity):
        x = y = gated(x, y, dtype=x.dtype, **take(gate="gate"))
    else:
        x, y = residual_modulated(
            x, y, module=block.norm2, upcast=True, into=block.attn2, **take(gate="gate")
        )
    y = block.attn2(y, text, None, None)
    for_mlp = take(shift="mlp_shift", scale="mlp_scale")
    x, y = residual_modulated(x, y, None, block.norm3, upcast=True, into=block.ffn, **for_mlp)
    return gated(_narrow(x), _narrow(block.ffn(y)), dtype=x.dtype, **take(gate="mlp_gate"))


def _narrow(x: Tensor) -> Tensor:
    """What stock's `x.float()` changes: a kernel widens all other dtypes itself."""
    return x.float() if x.dtype == torch.float64 else x


def _rope(cos: Tensor, sin: Tensor) -> Rope:
    """The tables hold each value twice, and broadcast to `[B, S, H, d]`."""
    missing_axes = (None,) * (4 - cos.dim())
    return Rope(cos[missing_axes][..., 0::2], sin[missing_axes][..., 1::2])


def attention_in(
    source: Any,
    always_parallel: bool,
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Tables = None,
) -> Tensor | Declined:
    """`always_parallel` says that the ranks share the attention to the context too."""
    if rotary_emb is not None and rotary_emb[0].dtype != rotary_emb[1].dtype:
        return Declined("its rotary tables differ in dtype")
    context, image, heads = encoder_hidden_states, None, (attn.heads, -1)
    if attn.add_k_proj is not None:
        split = context.shape[1] - _TEXT_TOKENS
        image, context = context[:, :split], context[:, split:]

    if attn.fused_projections:
        q, k, v = source._get_qkv_projections(attn, hidden_states, context)
    else:
        keys = hidden_states if context is None else context
        q, k, v = linears(hidden_states, attn.to_q, attn.to_k, attn.to_v, context=keys)
    v = torch.unflatten(v, 2, heads)
    if rotary_emb is None:
        q = torch.unflatten(modulated(attn.norm_q, q), 2, heads)
        k = torch.unflatten(modulated(attn.norm_k, k), 2, heads)
    else:
        q, q_norm = across_heads(attn.norm_q, q, attn.heads)
        k, k_norm = across_heads(attn.norm_k, k, attn.heads)
        rope = reused(_rope, rotary_emb)
        q, k, v = queries_and_keys(Stream(q, k, v, q_norm, k_norm, rope), in_fp32=False)

    from_image = None
    if image is not None:
        image_k, image_v = source._get_added_kv_projections(attn, image)
        image_k = modulated(attn.norm_added_k, image_k)
        image_k, image_v = image_k.unflatten(2, heads), image_v.unflatten(2, heads)
        from_image = attend(source, attn, q, image_k, image_v, parallel=always_parallel)
    y = attend(source, attn, q, k, v, attention_mask, parallel=always_parallel or context is None)
    return project_out(attn, y if from_image is None else gated(y, from_image))


attention = Recipe(
    stock,
    "WanAttention",
    processors=["WanAttnProcessor"],
    restates=["_get_qkv_projections"],
    reviewed="5c7e86e9",
)(functools.partial(attention_in, stock, False))

FAMILY = Family(blocks=[block], parts=[attention, shared.gelu_layer, *shared.NORMS])
