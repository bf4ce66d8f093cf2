from benchmarks.support.families import family_of
from ditfuse.models.vae import wan
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import BriefContract


class TestQwenImage(BriefContract):
    family, sample = family_of("vae.qwen_image", wan), AUTOENCODERS["qwen-image"]


class TestQwenImage21(BriefContract):
    family, sample = family_of("vae.qwen_image21", wan), AUTOENCODERS["qwen-image-2.1"]
