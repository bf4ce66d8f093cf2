import dataclasses

import pytest
import torch

from ditfuse.models.denoisers import cosmos
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig


@pytest.mark.without_a_gpu("essential", "smoke", "each_torch")
class TestCosmos(FamilyContract):
    family, sample = cosmos.FAMILY, SAMPLES["anima"]
    cacheable = False
    fuses_whole_model = False
    variants = ({}, {"extra_pos_embed_type": "learnable"})

    @pytest.mark.essential
    def test_a_timestep_for_each_frame_and_learned_positions(self, device):
        sample = self.sample.small().with_config(extra_pos_embed_type="learnable")
        rig = Rig(dataclasses.replace(sample, grid=(3, 2, 2)), device)
        rig.assert_all_fused(timestep=torch.rand(2, 1, 3, 1, 1).to(device, rig.dtype))
