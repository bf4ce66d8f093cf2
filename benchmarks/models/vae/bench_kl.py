from dataclasses import replace

from benchmarks.support.part_case import ScaleCase, compile_decoder, decoding, encoding
from ditfuse.models.vae import kl  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

VAE = AUTOENCODERS["flux2"]
CASES = [
    decoding("1024²", VAE, compile=compile_decoder),
    ScaleCase("FLUX.2's VAE, 1024² and 2048 × 5120", VAE, (256, 640)),
    ScaleCase(
        "The same VAE without its attention",
        replace(VAE, config={"mid_block_add_attention": False}),
        (256, 640),
    ),
    encoding("1024²", VAE),
]
