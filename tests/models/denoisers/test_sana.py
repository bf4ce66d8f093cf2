import pytest

from ditfuse.models.denoisers import sana
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("smoke")
class TestSana(FamilyContract):
    family, sample = sana.FAMILY, SAMPLES["sana"]
    cacheable = False
    feeds_linears_from_glue = False  # It casts that result first, and its MLP is convolutions.
    compiler = "aot_eager"  # Its linear attention and its convolutions' biases are PyTorch's.
    variants = ({}, {"qk_norm": "rms_norm_across_heads"})
    test_one_timestep_for_two_samples_stays_fused = None  # Stock needs one for each.

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        cross = {"num_cross_attention_heads": heads, "cross_attention_dim": 64 * heads}
        return sample.with_config(num_attention_heads=2 * heads, **cross)
