"""Z-Image's ControlNet, whose blocks are Z-Image's between two projections."""

from typing import Any

import torch
from diffusers.models.controlnets import controlnet_z_image as stock
from torch import Tensor

from ditfuse.models.denoisers import z_image
from ditfuse.models.parts.blocks import gated
from ditfuse.patching.arguments import Floats, PerSample
from ditfuse.patching.copies import copy_of
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Recipe


@Recipe(stock, "ZImageControlTransformerBlock", reviewed="de20d742")
def control_block(
    block: Any,
    c: Floats,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor,
    adaln_input: PerSample | None = None,
) -> Tensor:
    """`c` stacks the earlier blocks' hints and, last, the stream."""
    *hints, c = [gated(block.before_proj(c), x)] if block.block_id == 0 else c.unbind()
    c = z_image.block.fused(block, c, attn_mask, freqs_cis, adaln_input)
    return torch.stack([*hints, block.after_proj(c), c])


_COPIES = copy_of(z_image.FAMILY, stock)
FAMILY = Family([control_block], _COPIES.parts, _COPIES.blocks)
