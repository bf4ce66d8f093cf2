from benchmarks.support.part_case import compile_decoder, decoding, encoding, resized
from ditfuse.models.vae import kl  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

VAE = AUTOENCODERS["flux2"]
CASES = [
    decoding("1024²", VAE, compile=compile_decoder),
    decoding("2048 × 5120", resized(VAE, 256, 640), rounds=1),
    encoding("1024²", VAE),
]
