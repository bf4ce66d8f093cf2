from ditfuse.models.vae import qwen_image, qwen_image21
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import BriefContract


class TestQwenImage(BriefContract):
    family, sample = qwen_image.FAMILY, AUTOENCODERS["qwen-image"]


class TestQwenImage21(BriefContract):
    family, sample = qwen_image21.FAMILY, AUTOENCODERS["qwen-image-2.1"]
