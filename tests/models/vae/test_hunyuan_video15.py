import pytest

from ditfuse.models.vae.hunyuan_video15 import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract


@pytest.mark.without_a_gpu("smoke")
class TestHunyuanVideo15(Contract):
    family, sample = FAMILY, AUTOENCODERS["hunyuan-video15"]
    test_a_batch_in_channels_last = None  # Stock's attention mask does not fit a batch.

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 2, 2, 0.5)
