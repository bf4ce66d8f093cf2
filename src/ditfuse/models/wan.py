"""Wan 2.1 and 2.2: text and image to video, with a timestep for each sample or each token."""

from collections.abc import Sequence
from typing import Any

from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from ditfuse.models import shared
from ditfuse.models.parts.attention import Stream, Tables, across_heads, attend, project_out, qkv
from ditfuse.models.parts.blocks import Tabled, modulated, residual_modulated
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual
from ditfuse.patching.forwards import untouched
from ditfuse.patching.recipe import Family, Recipe

_TEXT_TOKENS = 512  # Any context before these is the image's.


@Recipe(stock, "WanTransformerBlock", reviewed="17ee444e")
def block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Sequence[Tensor],
) -> Tensor:
    x = hidden_states
    take = Tabled(temb if temb.dim() == 4 else temb[:, None], block.scale_shift_table[0].float())

    y = modulated(block.norm1, x, upcast=True, **take(shift=0, scale=1))
    y = block.attn1(y, None, None, rotary_emb)
    if untouched(block.norm2, nn.Identity):
        x = y = gated_residual(x, y, **take(gate=2))
    else:
        x, y = residual_modulated(x, y, module=block.norm2, upcast=True, **take(gate=2))
    y = block.attn2(y, encoder_hidden_states, None, None)
    x, y = residual_modulated(x, y, None, block.norm3, upcast=True, **take(shift=3, scale=4))
    return gated_residual(x, block.ffn(y), **take(gate=5))


@Recipe(stock, "WanAttention", processors=["WanAttnProcessor"], reviewed="6c0cc431")
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Tables = None,
) -> Tensor:
    context, image, heads = encoder_hidden_states, None, (attn.heads, -1)
    if attn.add_k_proj is not None:
        split = context.shape[1] - _TEXT_TOKENS
        image, context = context[:, :split], context[:, split:]

    q, k, v = stock._get_qkv_projections(attn, hidden_states, context)
    if rotary_emb is None:
        q, k, v = (x.unflatten(2, heads) for x in (attn.norm_q(q), attn.norm_k(k), v))
    else:
        q, q_norm = across_heads(attn.norm_q, q, attn.heads)
        k, k_norm = across_heads(attn.norm_k, k, attn.heads)
        rope = Rope(rotary_emb[0][..., 0::2], rotary_emb[1][..., 1::2])
        q, k, v = qkv(Stream(q, k, v.unflatten(2, heads), q_norm, k_norm, rope))

    from_image = None
    if image is not None:
        image_k, image_v = stock._get_added_kv_projections(attn, image)
        image_k = attn.norm_added_k(image_k)
        from_image = attend(
            stock, attn, q, image_k.unflatten(2, heads), image_v.unflatten(2, heads), parallel=False
        )
    y = attend(stock, attn, q, k, v, attention_mask, parallel=context is None)
    return project_out(attn, y if from_image is None else gated_residual(y, from_image))


FAMILY = Family(blocks=[block], parts=[attention, *shared.MLP, *shared.NORMS])
