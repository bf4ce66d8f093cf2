import pytest

from ditfuse.models.vae.cogvideox import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract


@pytest.mark.without_a_gpu("smoke")
class TestCogVideoX(Contract):
    family, sample = FAMILY, AUTOENCODERS["cogvideox"]

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 0.5, 0.5)
