from benchmarks.support.step_case import StepCase
from ditfuse.models.chroma import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [
    StepCase("Chroma, 1024², 4 + 4 blocks", FAMILY, SAMPLES["chroma"].shallow(4), compiled=False)
]
