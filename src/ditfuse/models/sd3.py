"""Stable Diffusion 3 and 3.5."""

import functools
from typing import Any

import torch.nn.functional as F
from diffusers.models import attention as stock
from diffusers.models import attention_processor
from torch import Tensor, nn

from ditfuse.models import shared
from ditfuse.models.parts.attention import project_out, qkv, stream
from ditfuse.models.parts.blocks import absorb, feed_forward, per_sample
from ditfuse.ops.row.modulate import gated_residual, modulate
from ditfuse.patching.recipe import Family, Recipe


@Recipe(stock, "JointTransformerBlock", reviewed="8b184e95")
def block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor]:
    image, text, options = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    y, *parameters = block.norm1(image, emb=temb)
    if block.context_pre_only:
        t_y = block.norm1_context(text, temb)
    else:
        t_y, *t_parameters = block.norm1_context(text, emb=temb)

    y, t_y = block.attn(hidden_states=y, encoder_hidden_states=t_y, **options)
    if block.use_dual_attention:
        gate, *parameters, second_input, second_gate = parameters
        image = gated_residual(image, y, *per_sample(gate))
        y, parameters = (
            block.attn2(hidden_states=second_input, **options),
            [second_gate, *parameters],
        )
    image = feed_forward(image, y, block.norm2, _chunked(block, block.ff), parameters)
    if block.context_pre_only:
        return None, image
    return feed_forward(
        text, t_y, block.norm2_context, _chunked(block, block.ff_context), t_parameters
    ), image


def _chunked(block: Any, mlp: nn.Module) -> Any:
    if block._chunk_size is None:
        return mlp
    return functools.partial(
        stock._chunked_feed_forward, mlp, chunk_dim=block._chunk_dim, chunk_size=block._chunk_size
    )


@Recipe(stock, "SD35AdaLayerNormZeroX", reviewed="5796cb7f")
def dual_norm(module: Any, hidden_states: Tensor, emb: Any = None) -> tuple[Tensor, ...]:
    shift, scale, *parameters, shift2, scale2, gate2 = module.linear(module.silu(emb)).chunk(9, 1)
    x, norm = absorb(module.norm, hidden_states)
    first = modulate(x, *per_sample(scale, shift), norm=norm)
    return first, *parameters, modulate(x, *per_sample(scale2, shift2), norm=norm), gate2


@Recipe(attention_processor, "Attention", processors=["JointAttnProcessor2_0"], reviewed="0383def0")
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: object = None,  # Stock ignores it too.
) -> Tensor | tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    projections = [attn.to_q(image), attn.to_k(image), attn.to_v(image)]
    size = projections[0].shape[-1] // attn.heads
    streams = [stream(projections, size, attn.norm_q, attn.norm_k, head_major=True)]
    if text is not None:
        projections = [attn.add_q_proj(text), attn.add_k_proj(text), attn.add_v_proj(text)]
        norms = attn.norm_added_q, attn.norm_added_k
        streams.append(stream(projections, size, *norms, head_major=True))
    q, k, v = (x.transpose(1, 2) for x in qkv(*streams, cat_v=True))
    del projections, streams
    y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).to(q.dtype)
    if text is None:
        return project_out(attn, y)
    y, text_y = y.tensor_split((image.shape[1],), 1)
    text_y = text_y if attn.context_pre_only else attn.to_add_out(text_y)
    return project_out(attn, y), text_y


FAMILY = Family(
    blocks=[block, shared.ada_norm_continuous],
    parts=[attention, dual_norm, shared.ada_norm_zero, *shared.MLP, *shared.NORMS],
)
