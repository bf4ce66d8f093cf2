from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.flux3 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("FLUX.3, 1024²", FAMILY, SAMPLES["flux3"])]
