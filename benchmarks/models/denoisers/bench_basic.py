from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.basic import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("SDXL, 1024²", FAMILY, SAMPLES["sdxl"], compiled=False)]
