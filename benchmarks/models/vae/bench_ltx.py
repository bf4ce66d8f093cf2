from benchmarks.support.part_case import decoding
from ditfuse.models.vae import ltx  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [decoding("704 × 512, 121 frames", AUTOENCODERS["ltx"], rounds=3)]
