from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.cosmos import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("Anima, 1024²", FAMILY, SAMPLES["anima"], compiled=False)]
