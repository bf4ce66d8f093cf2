from functools import partial

from benchmarks.support.weights_case import on_each_model
from ditfuse.models.linear import lora  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.linears import with_loras

CASES = [
    *on_each_model("One rank-32 LoRA", partial(with_loras, count=1)),
    *on_each_model("Three rank-32 LoRAs", partial(with_loras, count=3))[:1],
]
