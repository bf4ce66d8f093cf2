import pytest

from ditfuse.models.vae.hunyuan_video import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestHunyuanVideo(Contract):
    family, sample = FAMILY, AUTOENCODERS["hunyuan-video"]

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, None, 8, 8)
