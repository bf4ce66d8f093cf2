"""HunyuanVideo, and its image-to-video form, whose first frame takes other parameters."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_hunyuan_video as stock
from torch import Tensor

from ditfuse.models import shared
from ditfuse.models.parts.attention import Tables, attend, project_out, qkv, real_rope, stream
from ditfuse.models.parts.blocks import (
    attention_beside_mlp,
    choice_index,
    feed_forward,
    joined,
    modulated,
    per_sample,
)
from ditfuse.ops.head.qk_norm_rope import qk_norm_rope
from ditfuse.ops.row.modulate import gated_residual
from ditfuse.patching.recipe import Family, Recipe


def _first_frame_index(x: Tensor, tokens: int) -> Tensor:
    return choice_index(torch.arange(x.shape[1], device=x.device) < tokens, x)


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Tables = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    # The first block gets a transposed view of the patch embedding.
    video, text, index = hidden_states.contiguous(), encoder_hidden_states, None
    if type(block) is stock.HunyuanVideoTransformerBlock:
        y, *parameters = block.norm1(video, emb=temb)
    else:
        y, *both = block.norm1(video, temb, token_replace_emb, num_tokens)
        parameters = [torch.cat(pair) for pair in zip(both[:4], both[4:])]
        index = _first_frame_index(video, num_tokens)
    t_y, *t_parameters = block.norm1_context(text, emb=temb)

    y, t_y = block.attn(
        hidden_states=y,
        encoder_hidden_states=t_y,
        attention_mask=attention_mask,
        image_rotary_emb=freqs_cis,
    )
    video = feed_forward(video, y, block.norm2, block.ff, parameters, index=index)
    return video, feed_forward(text, t_y, block.norm2_context, block.ff_context, t_parameters)


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int = 0,
) -> tuple[Tensor, Tensor]:
    def attention(y: Tensor) -> Tensor:
        options = {"attention_mask": attention_mask, "image_rotary_emb": image_rotary_emb}
        return joined(
            *block.attn(hidden_states=y[:, :video], encoder_hidden_states=y[:, video:], **options)
        )

    video, x, index = hidden_states.shape[1], joined(hidden_states, encoder_hidden_states), None
    if type(block) is stock.HunyuanVideoSingleTransformerBlock:
        y, gate = block.norm(x, emb=temb)
        (gate,) = per_sample(gate)
    else:
        y, *gates = block.norm(x, temb, token_replace_emb, num_tokens)
        gate, index = torch.cat(gates), _first_frame_index(x, num_tokens)
    x = gated_residual(x, attention_beside_mlp(block, y, attention), gate, index=index)
    return x[:, :video], x[:, video:]


def _replacing_norm(
    module: Any,
    hidden_states: Tensor,
    emb: Tensor,
    token_replace_emb: Tensor,
    first_frame_num_tokens: int,
) -> tuple[Tensor, ...]:
    x = hidden_states
    usual, replaced = (
        module.linear(module.silu(e)).split(x.shape[-1], 1) for e in (emb, token_replace_emb)
    )
    shift, scale = torch.cat([usual[0], replaced[0]]), torch.cat([usual[1], replaced[1]])
    y = modulated(module.norm, x, scale, shift, index=_first_frame_index(x, first_frame_num_tokens))
    return y, *usual[2:], *replaced[2:]


@Recipe(
    stock,
    "Attention",
    processors=["HunyuanVideoAttnProcessor2_0"],
    restates=["diffusers.models.embeddings:apply_rotary_emb"],
    reviewed="c1af45a4",
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> tuple[Tensor, Tensor]:
    video, text, split = hidden_states, encoder_hidden_states, hidden_states.shape[1]
    size, rope = attn.inner_dim // attn.heads, real_rope(image_rotary_emb, video)
    x = joined(video, text) if attn.add_q_proj is None else video
    own = stream([attn.to_q(x), attn.to_k(x), attn.to_v(x)], size, attn.norm_q, attn.norm_k, rope)
    if attn.add_q_proj is None:  # One projection for both streams, but only the video turns.
        q, k, v = own.q.new_empty(own.q.shape), own.k.new_empty(own.k.shape), own.v
        for part, turn in ((slice(split), rope), (slice(split, None), None)):
            out = q[:, part], k[:, part]
            qk_norm_rope(
                own.q[:, part],
                own.k[:, part],
                q_norm=own.q_norm,
                k_norm=own.k_norm,
                rope=turn,
                out=out,
            )
    else:
        added = [attn.add_q_proj(text), attn.add_k_proj(text), attn.add_v_proj(text)]
        q, k, v = qkv(own, stream(added, size, attn.norm_added_q, attn.norm_added_k))
    del own
    y = attend(stock, attn, q, k, v, attention_mask)
    y, text_y = y[:, :split], y[:, split:]
    if getattr(attn, "to_out", None) is None:
        return y, text_y
    return project_out(attn, y), attn.to_add_out(text_y)


_GELU = ["torch.nn:GELU.forward"]
double_block = Recipe(stock, "HunyuanVideoTransformerBlock", reviewed="a64fb488")(_double_block)
single_block = Recipe(
    stock, "HunyuanVideoSingleTransformerBlock", restates=_GELU, reviewed="4a60d48a"
)(_single_block)
replacing_double_block = Recipe(
    stock, "HunyuanVideoTokenReplaceTransformerBlock", reviewed="66afc2a6"
)(_double_block)
replacing_single_block = Recipe(
    stock, "HunyuanVideoTokenReplaceSingleTransformerBlock", restates=_GELU, reviewed="e7331443"
)(_single_block)
replacing_norm = Recipe(stock, "HunyuanVideoTokenReplaceAdaLayerNormZero", reviewed="f359e64a")(
    _replacing_norm
)
replacing_single_norm = Recipe(
    stock, "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle", reviewed="ff3ce463"
)(_replacing_norm)

FAMILY = Family(
    blocks=[
        double_block,
        single_block,
        replacing_double_block,
        replacing_single_block,
        shared.ada_norm_continuous,
    ],
    parts=[
        *(attention, replacing_norm, replacing_single_norm),
        *(shared.ada_norm_zero, shared.ada_norm_single, *shared.MLP, *shared.NORMS),
    ],
)
