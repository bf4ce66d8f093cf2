from benchmarks.support.step_case import StepCase
from ditfuse.models.flux3 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("FLUX.3, 1024², 4 + 4 blocks", FAMILY, SAMPLES["flux3"].shallow(4))]
