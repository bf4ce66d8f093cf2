"""T5, the text encoder of FLUX.1, SD3 and others."""

from transformers.models.t5 import modeling_t5 as stock

from ditfuse.models.text.t5_architecture import family

FAMILY = family(stock, "T5")
