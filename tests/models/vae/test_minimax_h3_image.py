import pytest

pytest.importorskip("diffusers", minversion="0.43")

from benchmarks.support.families import family_of
from ditfuse.models.vae import minimax_h3
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import BriefContract


class TestMiniMaxH3Image(BriefContract):
    family, sample = family_of("vae.minimax_h3_image", minimax_h3), AUTOENCODERS["minimax-h3-image"]

    def test_tiled(self, device):
        self.pair(device, feature=lambda vae: vae.enable_tiling(8, 12, 4, 4)).assert_all_fused(
            "decode"
        )
