"""Wan VACE, whose control stream runs through Wan's block between two projections."""

from collections.abc import Sequence
from typing import Any

from diffusers.models.transformers import transformer_wan_vace as stock
from torch import Tensor

from ditfuse.models.denoisers import wan
from ditfuse.models.parts.blocks import gated
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe


@Recipe(stock, "WanVACETransformerBlock", reviewed="e5a3b5ee")
def control_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tokens,
    temb: Tokens,
    rotary_emb: Sequence[Tensor],
) -> tuple[Tensor | None, Tensor] | Declined:
    if declined := wan.unknown_parameters(block, temb):
        return declined
    x = control_hidden_states
    if block.proj_in is not None:
        x = gated(block.proj_in(x), hidden_states)
    x = wan.through_block(block, x, encoder_hidden_states, temb, rotary_emb)
    return None if block.proj_out is None else block.proj_out(x), x


FAMILY = Family([control_block], wan.FAMILY.parts, [wan.block])
