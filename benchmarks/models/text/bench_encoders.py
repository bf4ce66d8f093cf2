from benchmarks.support.part_case import prompting
from ditfuse.models.text import qwen3, t5, umt5  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.text_encoders import TEXT_ENCODERS

CASES = [
    prompting(TEXT_ENCODERS["qwen3"], use_cache=False, output_hidden_states=True),
    prompting(TEXT_ENCODERS["t5"]),
    prompting(TEXT_ENCODERS["umt5"]),
]
