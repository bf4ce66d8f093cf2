from benchmarks.support.step_case import StepCase
from ditfuse.cli.samples import SAMPLES
from ditfuse.models.ltx2 import FAMILY

CASES = [StepCase("LTX-2, 768 × 512, 121 frames", FAMILY, SAMPLES["ltx2"], rounds=3)]
