from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.minimax_h3 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "MiniMax-H3, 1344 × 768, 8 latent frames, 16 of 50 blocks",
        FAMILY,
        SAMPLES["minimax-h3"].shallow(16),
        rounds=3,
    )
]
