from ditfuse.models.vae.hunyuan_video import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract


class TestHunyuanVideo(Contract):
    family, sample = FAMILY, AUTOENCODERS["hunyuan-video"]
    without_a_gpu = ("installed_code", "no_fallback", "hooks_see")

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, None, 8, 8)
