from benchmarks.support.part_case import decoding
from ditfuse.models.vae import hunyuan_video15  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [decoding("480p, 17 frames", AUTOENCODERS["hunyuan-video15"], rounds=3)]
