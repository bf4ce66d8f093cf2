from benchmarks.support.step_case import StepCase
from ditfuse.cli.samples import SAMPLES
from ditfuse.models.flux import FAMILY

CASES = [StepCase("FLUX.1, 1024²", FAMILY, SAMPLES["flux"])]
