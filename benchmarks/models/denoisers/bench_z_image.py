from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.z_image import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("Z-Image, 1024²", FAMILY, SAMPLES["z-image"])]
