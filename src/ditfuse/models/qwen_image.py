"""Qwen-Image, and its editing models, whose reference tokens take other parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor, nn

from ditfuse.models import shared
from ditfuse.models.parts.attention import Tables, attend, project_dense, qkv, stream
from ditfuse.models.parts.blocks import choice_index, feed_forward, modulated, per_sample
from ditfuse.ops.rope import Rope
from ditfuse.patching.forwards import untouched
from ditfuse.patching.recipe import Family, Recipe
from ditfuse.patching.views import reused


@Recipe(
    stock,
    "QwenImageTransformerBlock",
    restates=["QwenImageTransformerBlock._modulate"],
    reviewed="80e355bb",
)
def block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    packed, t_packed = _packed_parameters(block, temb)
    if modulate_index is None:
        index, (packed, t_packed) = None, per_sample(packed, t_packed)
    else:
        index, (t_packed,) = choice_index(modulate_index != 0, image), per_sample(t_packed)
    shift, scale, *parameters = packed.chunk(6, -1)
    t_shift, t_scale, *t_parameters = t_packed.chunk(6, -1)

    y, t_y = block.attn(
        hidden_states=modulated(block.img_norm1, image, scale, shift, index=index),
        encoder_hidden_states=modulated(block.txt_norm1, text, t_scale, t_shift),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = feed_forward(
        image, y, block.img_norm2, block.img_mlp, parameters, index=index, clip=True
    )
    text = feed_forward(text, t_y, block.txt_norm2, block.txt_mlp, t_parameters, clip=True)
    return text, image


def _packed_parameters(block: Any, temb: Tensor) -> tuple[Tensor, Tensor]:
    """The image's and the text's. The host bounds this block, so they share a SiLU if they can."""
    image, text = block.img_mod, block.txt_mod
    if block.zero_cond_t:
        return image(temb), text(temb.chunk(2)[0])
    if not (_is_silu_and_linear(image) and _is_silu_and_linear(text)):
        return image(temb), text(temb)
    (_, linear), (_, t_linear), activated = image, text, F.silu(temb)
    return linear(activated), t_linear(activated)


def _is_silu_and_linear(chain: Any) -> bool:
    if not untouched(chain, nn.Sequential) or len(chain) != 2:
        return False
    silu, linear = chain
    return untouched(silu, nn.SiLU) and not silu.inplace and untouched(linear, nn.Linear)


def _ropes(*tables: Tensor) -> list[Rope]:
    return [Rope.from_complex(table) for table in tables]


@Recipe(
    stock,
    "Attention",
    processors=["QwenDoubleStreamAttnProcessor2_0"],
    restates=["apply_rotary_emb_qwen"],
    reviewed="efe52f68 392614e3",
)
def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    *,
    encoder_hidden_states_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> tuple[Tensor, Tensor]:
    image, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    if mask is not None:
        mask = torch.cat([mask, image.new_ones(image.shape[:2], dtype=torch.bool)], 1)
        mask = mask[:, None, None]
    rope, text_rope = reused(_ropes, image_rotary_emb) if image_rotary_emb else (None, None)
    size = attn.inner_dim // attn.heads

    own = [attn.to_q(image), attn.to_k(image), attn.to_v(image)]
    added = [attn.add_q_proj(text), attn.add_k_proj(text), attn.add_v_proj(text)]
    image_stream = stream(own, size, attn.norm_q, attn.norm_k, rope)
    text_stream = stream(added, size, attn.norm_added_q, attn.norm_added_k, text_rope)
    heads = qkv(text_stream, image_stream, cat_v=True)
    del own, added, image_stream, text_stream
    y = attend(stock, attn, *heads, mask)
    return project_dense(attn, y, text.shape[1])


FAMILY = Family(
    blocks=[block, shared.ada_norm_continuous],
    parts=[attention, *shared.MLP, *shared.NORMS],
)
