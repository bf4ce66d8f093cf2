from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.chroma import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("Chroma, 1024²", FAMILY, SAMPLES["chroma"], compiled=False, rounds=3)]
