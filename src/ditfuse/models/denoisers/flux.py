"""FLUX.1."""

import functools
from typing import Any

from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    PROJECTIONS,
    Tables,
    apart,
    attend,
    flux_heads,
    project_dense,
    project_out,
)
from ditfuse.models.parts.blocks import (
    feed_forward,
    gated,
    joined,
    per_sample,
)
from ditfuse.models.parts.mlp import attention_beside_mlp
from ditfuse.models.parts.positions import rotary_tables
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe


@Recipe(stock, "FluxTransformerBlock", reviewed="a17b0c56")
def double_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    options = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    return two_streams(block, hidden_states, encoder_hidden_states, temb, temb, options)


def two_streams(
    block: Any, image: Tensor, text: Tensor, emb: Tensor, text_emb: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    y, parameters, t_y, t_parameters = shared.both_ada_norms(block, image, text, emb, text_emb)
    y, t_y, *from_ip_adapter = block.attn(hidden_states=y, encoder_hidden_states=t_y, **options)
    image = feed_forward(image, y, block.norm2, block.ff, parameters)
    if from_ip_adapter:
        image = gated(image, from_ip_adapter[0])
    text = feed_forward(text, t_y, block.norm2_context, block.ff_context, t_parameters, clip=True)
    return text, image


@Recipe(
    stock, "FluxSingleTransformerBlock", restates=["torch.nn:GELU.forward"], reviewed="544314d1"
)
def single_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    image_rotary_emb: Tables = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    options = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    text, x = encoder_hidden_states.shape[1], joined(encoder_hidden_states, hidden_states)
    x = one_stream(block, x, temb, options)
    return x[:, :text], x[:, text:]


def one_stream(block: Any, x: Tensor, emb: Tensor, options: dict[str, Any]) -> Tensor:
    y, gate = block.norm(x, emb=emb)
    y = attention_beside_mlp(block, y, lambda y: block.attn(hidden_states=y, **options))
    return gated(x, block.proj_out(y), *per_sample(gate), clip=True)


def attention_in(
    source: Any,
    by_count: bool,
    is_dense: bool,
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
    *,
    ip_hidden_states: object = None,  # These two are meant for other processors.
    ip_adapter_masks: object = None,
) -> Tensor | tuple[Tensor, Tensor] | Declined:
    """With `is_dense`, that file's processor copies each stream before its output linear."""
    text = encoder_hidden_states
    if (text is None) != (attn.added_kv_proj_dim is None):
        return Declined("it has text without projections for it, or those without text")
    heads = flux_heads(source, attn, hidden_states, text, image_rotary_emb, by_count)
    y = attend(source, attn, *heads, attention_mask)
    del heads
    if text is None:
        return y
    if is_dense:
        return project_dense(attn, y, text.shape[1])
    text_y, y = apart(y, text.shape[1])
    return project_out(attn, y), attn.to_add_out(text_y)


attention = Recipe(
    stock,
    "FluxAttention",
    processors=["FluxAttnProcessor"],
    restates=["apply_rotary_emb", *PROJECTIONS],
    reviewed="b8bebed2 ea20133e",
)(functools.partial(attention_in, stock, False, True))


@Recipe(stock, "FluxPosEmbed", restates=["get_1d_rotary_pos_embed"], reviewed="9470ca20")
def positions(module: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    return rotary_tables(stock, module, ids, ids.shape[-1])


FAMILY = Family(
    blocks=[double_block, single_block],
    beside=[positions, shared.ada_norm_continuous],
    parts=[
        attention,
        shared.ada_norm_zero,
        shared.ada_norm_single,
        shared.gelu_layer,
        *shared.NORMS,
    ],
)
