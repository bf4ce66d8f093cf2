from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.ltx2 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("LTX-2, 768 × 512, 121 frames", FAMILY, SAMPLES["ltx2"], rounds=3)]
