import pytest
import torch

from ditfuse.models.vae import minimax_h3  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from tests.models.vae.contract import Contract


class TestMiniMaxH3(Contract):
    family, sample = family_in(TABLE["vae.minimax_h3"]), AUTOENCODERS["minimax-h3"]
    frames = {"decode": 12, "encode": 17}  # noqa: RUF012

    def halves(self, direction):
        return False

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 4, 4)

    @pytest.mark.parametrize("tokens", [4, 5, 7])
    def test_clips_and_tiles_are_joined_as_in_stock(self, device, tokens):
        def cheap_decoder(vae):
            del vae.decoder.transformer_blocks[1:]
            self.enable_small_tiles(vae)

        pair = self.pair(device, feature=cheap_decoder)
        pair.inputs["decode"] = noise(
            (4, tokens, 3, 3 if tokens == 4 else 2), torch.bfloat16, device
        )
        pair.assert_all_fused("decode")

    @pytest.mark.filterwarnings("ignore:Mismatch dtype")
    def test_all_weights_in_bf16(self, device):
        self.pair(device, feature=lambda vae: vae.bfloat16()).assert_all_fused()
