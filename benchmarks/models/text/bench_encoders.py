from benchmarks.support.part_case import prompting
from ditfuse.models.text import clip, decoder, t5, umt5  # noqa: F401  They tie it to the recipes.
from ditfuse.samples.text_encoders import TEXT_ENCODERS

_DECODERS = ("qwen3", "qwen3-vl", "qwen2.5-vl", "llama", "mistral", "smollm3", "gemma2", "gemma3")
CASES = [
    *(
        prompting(TEXT_ENCODERS[name], use_cache=False, output_hidden_states=True)
        for name in _DECODERS
    ),
    *(prompting(TEXT_ENCODERS[name]) for name in ("clip", "clip-g", "t5", "umt5")),
]
