from ditfuse.models.vae.ltx2 import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract


class TestLTX2(Contract):
    family, sample = FAMILY, AUTOENCODERS["ltx2"]
    least = 2  # It pads by reflection.

    def enable_small_tiles(self, vae):
        vae.enable_tiling(12, 8, None, 12, 8)
