import pytest

pytest.importorskip("diffusers", minversion="0.43")

from ditfuse.models.vae import minimax_h3  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import BriefContract


class TestMiniMaxH3Image(BriefContract):
    family, sample = family_in(TABLE["vae.minimax_h3_image"]), AUTOENCODERS["minimax-h3-image"]

    def test_tiled(self, device):
        self.pair(device, feature=lambda vae: vae.enable_tiling(8, 12, 4, 4)).assert_all_fused(
            "decode"
        )
