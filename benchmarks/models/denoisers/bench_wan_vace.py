from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.wan_vace import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "Wan 2.1 VACE 1.3B, 480p, 81 frames",
        FAMILY,
        SAMPLES["wan-vace"],
        rounds=1,
        compiled=False,
    )
]
