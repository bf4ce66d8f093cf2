from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers import minimax_h3  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "MiniMax-H3 for pictures, 1024², 16 of 50 blocks",
        family_in(TABLE["minimax_h3_image"]),
        SAMPLES["minimax-h3-image"].shallow(16),
        compiled=False,
    )
]
