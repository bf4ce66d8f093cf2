import dataclasses

import pytest
import torch

from ditfuse.cli.samples import SAMPLES
from ditfuse.models import qwen_image
from tests.models.contract import ContextParallelContract, FamilyContract
from tests.models.rig import Rig


class TestQwenImage(FamilyContract, ContextParallelContract):
    family, sample = qwen_image.FAMILY, SAMPLES["qwen-image"]

    def editing(self, sample):
        return dataclasses.replace(sample.with_config(zero_cond_t=True), grid=(2, *sample.grid[1:]))

    def test_editing_picks_parameters_per_token(self, device, dtype):
        Rig(self.editing(self.sample.small()), device, dtype).assert_all_fused()

    def test_controlnet_residuals_and_a_mask(self, rig):
        mask = torch.arange(8, device=rig.device) < torch.tensor([[5], [8]], device=rig.device)
        rig.assert_all_fused(
            encoder_hidden_states_mask=mask, controlnet_block_samples=[rig.noise(2, 12, 256)]
        )

    def parallel_sample(self):
        return self.editing(self.sample.small())

    @pytest.mark.gpu
    def test_editing_at_published_width(self):
        Rig(self.editing(self.sample.shallow(2)), "cuda").assert_all_fused()
