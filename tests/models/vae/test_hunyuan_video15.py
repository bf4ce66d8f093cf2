import pytest

from ditfuse.models.vae.hunyuan_video15 import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract


@pytest.mark.without_a_gpu("smoke")
class TestHunyuanVideo15(Contract):
    family, sample = FAMILY, AUTOENCODERS["hunyuan-video15"]
    test_a_batch_in_channels_last, batch = None, 1  # Stock's attention mask does not fit a batch.

    def halves(self, direction):
        return direction == "decode"  # Half of its picture is no multiple of 16.

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 2, 2, 0.5)
