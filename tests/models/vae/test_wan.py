import torch

from ditfuse.models.vae.wan import FAMILY
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.rig import on_kernels
from tests.models.vae.contract import BriefContract, Contract
from tests.support.bits import assert_same_bits


class TestWan21(Contract):
    family, sample = FAMILY, AUTOENCODERS["wan"]
    without_a_gpu = ("installed_code", "no_fallback", "hooks_see", "a_stream")

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 8, 8)

    def test_a_stream_keeps_stocks_cache_and_either_decoder_can_go_on(self, device):
        pair, found = self.pair(device), []
        for decoders in ([pair.stock] * 3, [pair.twin, pair.twin, pair.stock]):
            cache = [None] * 40
            with on_kernels():
                frames = [
                    vae.decoder(z, feat_cache=cache, feat_idx=[0])
                    for vae, z in zip(decoders, pair.inputs["decode"].split(1, 2))
                ]
            found.append(frames + [entry for entry in cache if isinstance(entry, torch.Tensor)])
        assert_same_bits(*found)


class TestWan22(BriefContract):
    family, sample = FAMILY, AUTOENCODERS["wan2.2"]
