import dataclasses

import pytest

from ditfuse.models.denoisers import skyreels_v2
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig
from tests.models.training import assert_same_step, training


@pytest.mark.without_a_gpu("smoke")
class TestSkyReelsV2(FamilyContract):
    family, sample = skyreels_v2.FAMILY, SAMPLES["skyreels-v2"]
    cacheable = False
    variants = ({}, {"num_frame_per_block": 2}, {"image_dim": 16, "added_kv_proj_dim": 256})

    @pytest.mark.smoke
    def test_diffusion_forcing_with_a_causal_mask(self, device):
        sample = self.sample.small().with_config(num_frame_per_block=2)
        rig = Rig(dataclasses.replace(sample, grid=(4, 1, 2)), device)
        timesteps = 500 + 100 * rig.noise(2, 4).float()
        rig.assert_all_fused(timestep=timesteps, enable_diffusion_forcing=True)

    def test_the_gradients_of_diffusion_forcing(self, rig):
        timesteps = 500 + 100 * rig.noise(2, 2).float()
        rig.inputs |= {"timestep": timesteps, "enable_diffusion_forcing": True}
        rig.enable(lambda model: model.train().requires_grad_(), "after")
        with training():
            assert_same_step(rig)
