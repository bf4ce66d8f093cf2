from benchmarks.support.step_case import StepCase
from ditfuse.models.minimax_h3_image import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "MiniMax-H3 for pictures, 1024², 16 of 50 blocks",
        FAMILY,
        SAMPLES["minimax-h3-image"].shallow(16),
        compiled=False,
    )
]
