from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.flux import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("FLUX.1, 1024²", FAMILY, SAMPLES["flux"])]
