from benchmarks.support.part_case import compile_decoder, decoding
from ditfuse.models.vae import wan  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [
    decoding("1024²", AUTOENCODERS["qwen-image"], compile=compile_decoder),
    decoding("1024²", AUTOENCODERS["qwen-image-2.1"]),
]
