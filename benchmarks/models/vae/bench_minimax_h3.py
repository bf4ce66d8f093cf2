from benchmarks.support.part_case import compile_decoder, decoding
from benchmarks.support.replay_case import ReplayCase
from ditfuse.models.vae import minimax_h3  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

CASES = [
    decoding("544p, 124 frames", AUTOENCODERS["minimax-h3"], compile=compile_decoder, rounds=1),
    decoding("1024²", AUTOENCODERS["minimax-h3-image"], rounds=3),
]
CASES.append(ReplayCase.of(CASES[0]))
