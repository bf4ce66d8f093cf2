from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.krea2 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("Krea 2, 1024²", FAMILY, SAMPLES["krea2"], rounds=3)]
