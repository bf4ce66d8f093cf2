import pytest

from ditfuse.models.denoisers import krea2
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestKrea2(FamilyContract):
    family, sample = krea2.FAMILY, SAMPLES["krea2"]
    cacheable = False
    unfused_in_training = ("row_backward",)  # The text's layers get a transposed gradient.

    def with_heads(self, sample, choose):
        heads, shared = choose([(1, 1), (2, 1), (4, 2)])
        return sample.with_config(num_attention_heads=heads, num_key_value_heads=shared)
