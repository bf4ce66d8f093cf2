from benchmarks.support.part_case import decoding
from ditfuse.models.vae import ltx2  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [decoding("512p, 121 frames", AUTOENCODERS["ltx2"], rounds=3)]
