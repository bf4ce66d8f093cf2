import pytest

from ditfuse.models.denoisers import ltx
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("smoke")
class TestLTX(FamilyContract):
    family, sample = ltx.FAMILY, SAMPLES["ltx"]
    cacheable = False
    test_one_timestep_for_two_samples_stays_fused = None  # Stock needs one for each.

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        return sample.with_config(num_attention_heads=heads, cross_attention_dim=64 * heads)

    @pytest.mark.smoke
    def test_a_timestep_for_each_token(self, rig):
        tokens = rig.inputs["hidden_states"].shape[1]
        rig.assert_all_fused(timestep=500 + 100 * rig.noise(2, tokens).float())
