from benchmarks.support.step_case import StepCase
from ditfuse.cli.samples import SAMPLES
from ditfuse.models.z_image import FAMILY

CASES = [StepCase("Z-Image, 1024²", FAMILY, SAMPLES["z-image"])]
