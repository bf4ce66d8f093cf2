from benchmarks.support.step_case import StepCase
from ditfuse.cli.samples import SAMPLES
from ditfuse.models.qwen_image import FAMILY

CASES = [StepCase("Qwen-Image, 1024²", FAMILY, SAMPLES["qwen-image"])]
