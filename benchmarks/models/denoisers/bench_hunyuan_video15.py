from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.hunyuan_video15 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "HunyuanVideo 1.5, 480p, 29 frames",
        FAMILY,
        SAMPLES["hunyuan-video15"],
        rounds=1,
        compiled=False,
    )
]
