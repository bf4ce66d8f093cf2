from benchmarks.support.step_case import StepCase
from ditfuse.models.wan_vace import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "Wan 2.1 VACE 1.3B, 480p, 81 frames, 4 + 2 blocks",
        FAMILY,
        SAMPLES["wan-vace"].shallow(4),
        compiled=False,
    )
]
