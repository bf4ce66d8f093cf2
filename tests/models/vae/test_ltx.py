import dataclasses

import pytest
import torch

from ditfuse.models.vae.ltx import FAMILY
from ditfuse.patching.reporting import report
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.rig import on_kernels
from tests.models.vae.contract import Contract, Pair
from tests.support.bits import assert_same_bits


@pytest.mark.without_a_gpu("smoke")
class TestLTX(Contract):
    family, sample = FAMILY, AUTOENCODERS["ltx"]

    def enable_small_tiles(self, vae):
        vae.enable_tiling(12, 8, None, 8, 4)

    @pytest.mark.smoke
    @pytest.mark.parametrize("batch", [1, 2])
    def test_a_decoder_that_takes_a_timestep(self, device, batch):
        sample = self.sample.small()
        config = sample.config | {
            "timestep_conditioning": True,
            "decoder_block_out_channels": (8, 8),
        }
        pair = Pair(dataclasses.replace(sample, config=config), device, batch=batch)
        timestep = torch.linspace(0.05, 0.1, batch, device=device, dtype=torch.bfloat16)
        with on_kernels():
            got, due = (
                vae.decode(pair.inputs["decode"], timestep).sample
                for vae in (pair.twin, pair.stock)
            )
        assert_same_bits(got, due)
        assert report(pair.twin).fused > 0 == report(pair.twin).fallback
