from benchmarks.support.families import family_of
from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers import minimax_h3
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "MiniMax-H3 for pictures, 1024², 16 of 50 blocks",
        family_of("minimax_h3_image", minimax_h3),
        SAMPLES["minimax-h3-image"].shallow(16),
        compiled=False,
    )
]
