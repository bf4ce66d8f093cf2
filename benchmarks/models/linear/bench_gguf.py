from functools import partial

from benchmarks.support.weights_case import on_each_model
from ditfuse.models.linear import gguf  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.linears import as_gguf

CASES = [
    *on_each_model("GGUF Q4_K", partial(as_gguf, format_name="Q4_K")),
    *on_each_model("GGUF Q8_0", partial(as_gguf, format_name="Q8_0"))[:1],
]
