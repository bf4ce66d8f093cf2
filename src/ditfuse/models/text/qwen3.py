"""Qwen3, the text encoder of FLUX.2 klein and Z-Image."""

from transformers.models.qwen3 import modeling_qwen3 as stock

from ditfuse.models.text.qwen3_architecture import family

FAMILY = family(
    stock, "Qwen3", ("scaling", "sliding_window"), attention_reviewed="5163a1a2 c93c529e 166a1dfc"
)
