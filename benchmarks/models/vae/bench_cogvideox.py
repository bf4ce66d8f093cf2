from benchmarks.support.part_case import decoding
from ditfuse.models.vae import cogvideox  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [decoding("480p, 17 frames", AUTOENCODERS["cogvideox"], rounds=3)]
