import torch

from benchmarks.support.part_case import ScaleCase, compile_decoder, decoding, encoding
from ditfuse.models.vae import wan  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

VAE = AUTOENCODERS["wan"]
CASES = [
    decoding("480p, 81 frames", VAE, compile=compile_decoder, rounds=3),
    decoding("480p, 81 frames, fp32", VAE, torch.float32, compile=compile_decoder, rounds=1),
    ScaleCase("Wan 2.1's VAE, 81 and 801 frames of 480p", VAE, (201, 60, 104), warm_up=False),
    encoding("480p, 81 frames", VAE, rounds=1),
    decoding("704p, 49 frames", AUTOENCODERS["wan2.2"], rounds=1),
]
