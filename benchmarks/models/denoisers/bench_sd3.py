from benchmarks.support.step_case import HOST_BOUND_ROUNDS, StepCase
from ditfuse.models.denoisers.sd3 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("SD3.5 large, 1024²", FAMILY, SAMPLES["sd3"], rounds=HOST_BOUND_ROUNDS)]
