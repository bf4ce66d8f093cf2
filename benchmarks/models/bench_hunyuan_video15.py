from benchmarks.support.step_case import StepCase
from ditfuse.models.hunyuan_video15 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase(
        "HunyuanVideo 1.5, 480p, 29 frames, 4 blocks",
        FAMILY,
        SAMPLES["hunyuan-video15"].shallow(4),
        compiled=False,
    )
]
