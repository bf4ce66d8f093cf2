"""MiniMax-H3's image model, whose blocks are copies of the video model's."""

import dataclasses

from diffusers.models.transformers import transformer_minimax_h3_image as stock

from ditfuse.models import minimax_h3
from ditfuse.patching.copies import copy_of

FAMILY = dataclasses.replace(
    copy_of(minimax_h3.FAMILY, stock, lambda name: name.replace("MiniMaxH3", "MiniMaxH3Image")),
    model=stock.MiniMaxH3ImageTransformer2DModel,
)
