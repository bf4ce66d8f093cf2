from benchmarks.support.step_case import StepCase
from ditfuse.models.denoisers.qwen_image21 import FAMILY
from ditfuse.samples.denoisers import SAMPLES

CASES = [StepCase("Qwen-Image 2.1, 1024²", FAMILY, SAMPLES["qwen-image21"])]
