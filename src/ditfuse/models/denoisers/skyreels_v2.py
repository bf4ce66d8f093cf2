"""SkyReels V2: Wan's block with a mask, and with its parameters for each token in another order."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

from diffusers.models.transformers import transformer_skyreels_v2 as stock
from torch import Tensor

from ditfuse.models.denoisers import wan
from ditfuse.patching.arguments import Axes, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.gradients import needed
from ditfuse.runtime.step import may_need_gradients


@Recipe(stock, "SkyReelsV2TransformerBlock", reviewed="a3de979f")
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tensor,
    temb: Annotated[Tensor, Axes(3, 4)],
    rotary_emb: Sequence[Tensor],
    attention_mask: Tensor | None,
) -> Tensor | Declined:
    if temb.dim() == 4:
        if may_need_gradients() and needed(temb, block.scale_shift_table):
            return Declined(
                "it trains parameters for each token, which stock sums in another order"
            )
        temb = temb.transpose(1, 2)
    return wan.unknown_parameters(block, temb) or wan.through_block(
        block, hidden_states, encoder_hidden_states, temb, rotary_emb, attention_mask
    )


attention = Recipe(
    stock,
    "SkyReelsV2Attention",
    processors=["SkyReelsV2AttnProcessor"],
    restates=["_get_qkv_projections"],
    reviewed="bf35f1f0",
)(functools.partial(wan.attention_in, stock, True))

FAMILY = Family(blocks=[block], parts=[attention, *wan.FAMILY.parts[1:]])
