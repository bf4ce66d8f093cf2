"""Qwen-Image, and its editing models, whose reference tokens take other parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Tables,
    attend,
    joint,
    project,
    project_added,
    project_dense,
    stream,
)
from ditfuse.models.parts.blocks import (
    choosing,
    feed_forward,
    modulated,
    per_sample,
)
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.memo import reused


@Recipe(
    stock,
    "QwenImageTransformerBlock",
    restates=["QwenImageTransformerBlock._modulate"],
    reviewed="80e355bb",
)
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    encoder_hidden_states_mask: Tensor | None,
    temb: PerSample,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    packed = block.img_mod(temb)
    (t_packed,) = per_sample(block.txt_mod(temb.chunk(2)[0] if block.zero_cond_t else temb))
    own: Sequence[Tensor]
    if modulate_index is None:
        own, index = per_sample(packed)[0].chunk(6, -1), None
    else:
        own, index = choosing(modulate_index != 0, packed.shape[0] // 2, packed.chunk(6, -1))
    shift, scale, *parameters = own
    t_shift, t_scale, *t_parameters = t_packed.chunk(6, -1)

    y, t_y = block.attn(
        hidden_states=modulated(block.img_norm1, image, scale, shift, index=index, into=block.attn),
        encoder_hidden_states=modulated(block.txt_norm1, text, t_scale, t_shift, into=block.attn),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = feed_forward(
        image, y, block.img_norm2, block.img_mlp, parameters, index=index, clip=True
    )
    text = feed_forward(text, t_y, block.txt_norm2, block.txt_mlp, t_parameters, clip=True)
    return text, image


def _ropes(*tables: Tensor) -> list[Rope]:
    return [Rope.from_complex(table) for table in tables]


@Recipe(
    stock,
    "Attention",
    processors=["QwenDoubleStreamAttnProcessor2_0"],
    restates=["apply_rotary_emb_qwen"],
    reviewed="efe52f68 392614e3 27142da0",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    *,
    encoder_hidden_states_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> tuple[Tensor, Tensor] | Declined:
    image, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    tables = image_rotary_emb
    if tables is not None and not (tables[0].is_complex() and tables[1].is_complex()):
        return Declined("its rotary tables are not complex")
    if mask is not None:
        mask = torch.cat([mask, image.new_ones(image.shape[:2], dtype=torch.bool)], 1)
        mask = mask[:, None, None]
    rope, text_rope = (None, None) if tables is None else reused(_ropes, tables)
    size = (-1, attn.inner_dim // attn.heads)

    own, added = project(attn, image), project_added(attn, text)
    image_stream = stream(own, size, attn.norm_q, attn.norm_k, rope)
    text_stream = stream(added, size, attn.norm_added_q, attn.norm_added_k, text_rope)
    heads = joint(text_stream, image_stream)
    del own, added, image_stream, text_stream
    y = attend(stock, attn, *heads, mask)
    return project_dense(attn, y, text.shape[1])


FAMILY = Family(
    blocks=[block],
    beside=[shared.ada_norm_continuous],
    parts=[attention, shared.gelu_layer, *shared.NORMS],
)
