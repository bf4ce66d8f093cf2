"""Chroma: FLUX.1's blocks, with parameters that come ready-made, and a mask."""

from typing import Any

from diffusers.models.transformers import transformer_chroma as stock
from torch import Tensor

from ditfuse.models.denoisers import flux
from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import Tables
from ditfuse.models.parts.blocks import modulated, per_sample
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe


def _options(tables: Tables, mask: Tensor | None, others: dict[str, Any] | None) -> dict[str, Any]:
    mask = None if mask is None else mask[:, None, None, :] * mask[:, None, :, None]
    return {"image_rotary_emb": tables, "attention_mask": mask, **(others or {})}


@Recipe(stock, "ChromaTransformerBlock", reviewed="0616fdab")
def double_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: Tokens,
    image_rotary_emb: Tables = None,
    attention_mask: Tensor | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    options = _options(image_rotary_emb, attention_mask, joint_attention_kwargs)
    embeddings = temb[:, :6], temb[:, 6:]
    return flux.two_streams(block, hidden_states, encoder_hidden_states, *embeddings, options)


@Recipe(
    stock, "ChromaSingleTransformerBlock", restates=["torch.nn:GELU.forward"], reviewed="d33f79e2"
)
def single_block(
    block: Any,
    hidden_states: Tokens,
    temb: Tokens,
    image_rotary_emb: Tables = None,
    attention_mask: Tensor | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Tensor:
    options = _options(image_rotary_emb, attention_mask, joint_attention_kwargs)
    return flux.one_stream(block, hidden_states, temb, options)


@Recipe(stock, "ChromaAdaLayerNormZeroPruned", reviewed="fa3083ec")
def double_norm(module: Any, x: Tokens, *, emb: Tokens) -> tuple[Tensor, ...] | Declined:
    if module.emb is not None:
        return Declined("it embeds a timestep itself")
    shift, scale, *rest = emb.flatten(1, 2).chunk(6, 1)
    return modulated(module.norm, x, *per_sample(scale, shift)), *rest


@Recipe(stock, "ChromaAdaLayerNormZeroSinglePruned", reviewed="abc5e740")
def single_norm(module: Any, x: Tokens, emb: Tokens) -> tuple[Tensor, Tensor]:
    shift, scale, gate = emb.flatten(1, 2).chunk(3, 1)
    return modulated(module.norm, x, *per_sample(scale, shift)), gate


@Recipe(stock, "ChromaAdaLayerNormContinuousPruned", reviewed="1339a323")
def last_norm(module: Any, x: Tokens, emb: Tokens) -> Tensor:
    shift, scale = emb.flatten(1, 2).to(x.dtype).chunk(2, 1)
    return modulated(module.norm, x, *per_sample(scale, shift))


FAMILY = Family(
    blocks=[double_block, single_block],
    beside=[last_norm, flux.positions],
    parts=[double_norm, single_norm, flux.attention, shared.gelu_layer, *shared.NORMS],
)
