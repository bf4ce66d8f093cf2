from benchmarks.support.part_case import decoding
from ditfuse.models.vae import dc  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [decoding("1024²", AUTOENCODERS["dc"], rounds=3)]
