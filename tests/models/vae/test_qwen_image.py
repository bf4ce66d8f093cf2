from ditfuse.models.vae import wan  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import BriefContract


class TestQwenImage(BriefContract):
    family, sample = family_in(TABLE["vae.qwen_image"]), AUTOENCODERS["qwen-image"]


class TestQwenImage21(BriefContract):
    family, sample = family_in(TABLE["vae.qwen_image21"]), AUTOENCODERS["qwen-image-2.1"]
