import pytest

from ditfuse.models.denoisers import z_image
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


class TestZImage(FamilyContract):
    family, sample = z_image.FAMILY, SAMPLES["z-image"]
    capturable = fuses_whole_model = False

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        return sample.with_config(n_heads=heads, n_kv_heads=heads, dim=128 * heads)

    def cacheable_rig(self, device):
        pytest.skip("stock's FirstBlockCache does not work on this family")

    def test_prompts_of_different_lengths_and_controlnet_residuals(self, rig):
        prompts = [rig.noise(5, 32), rig.noise(40, 32)]
        rig.assert_all_fused(cap_feats=prompts, controlnet_block_samples={0: rig.noise(2, 96, 256)})

    def test_omni_mode_picks_parameters_per_token(self, rig):
        rig.assert_all_fused(
            x=[[rig.noise(16, 1, 4, 4), latents] for latents in rig.inputs["x"]],
            cap_feats=[[rig.noise(3, 32), prompt] for prompt in rig.inputs["cap_feats"]],
            siglip_feats=[None, None],
            image_noise_mask=[[0, 1], [0, 1]],
        )
