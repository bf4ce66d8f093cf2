import dataclasses

import pytest

from ditfuse.models.vae import layers, maps
from ditfuse.models.vae.kl import FAMILY
from ditfuse.patching.reporting import report
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import BriefContract, Contract, Pair, channels_last


@pytest.fixture(autouse=True)
def _size_of_maps(request, monkeypatch):
    """The tests' maps are all small, but most of these tests are about what large ones do."""
    if request.cls is not TestSmallMaps and "published" not in request.node.name:
        monkeypatch.setattr(layers, "LARGE", 0)


class TestFlux2(Contract):
    family, sample = FAMILY, AUTOENCODERS["flux2"]

    def enable_small_tiles(self, vae):
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = 8, 4

    def test_an_expanded_input_without_a_gpu_too(self, device):
        self.test_a_grey_picture_that_is_expanded_to_its_channels(device)

    def test_each_order_of_the_group_norm(self, device, release):
        self.pair(device).assert_all_fused("decode", layout=channels_last)

    def test_large_weights_are_rearranged_by_a_kernel(self, device, monkeypatch):
        pair = self.pair(device)
        pair.assert_all_fused("decode")
        usual = report(pair.twin).fused
        monkeypatch.setattr(maps, "_LARGE_WEIGHT", 16 * 16 * 9)
        pair.assert_all_fused("decode")
        assert report(pair.twin).fused > 2 * usual

    @pytest.mark.gpu
    def test_past_two_billion_elements(self):
        """The last block's input is 256 × 2048 × 4224."""
        pair = Pair(dataclasses.replace(self.sample, latent_shape=(32, 256, 528)), "cuda")
        pair.assert_all_fused("decode")


class TestKL(BriefContract):
    family, sample = FAMILY, AUTOENCODERS["kl"]


@pytest.mark.without_a_gpu("essential", "smoke")
class TestSmallMaps(Contract):
    family, sample = FAMILY, AUTOENCODERS["kl"]
    enable_small_tiles = TestFlux2.enable_small_tiles
