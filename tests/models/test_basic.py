import pytest

from ditfuse.models import basic
from ditfuse.models.vae import convolution
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ESSENTIALS, FamilyContract


class TestSDXL(FamilyContract):
    family, sample = basic.FAMILY, SAMPLES["sdxl"]
    cacheable = False
    left_by_fusing = ("Attention: its processor is a FusedAttnProcessor2_0",)
    left_by_casting = ("Conv2d",)
    first_grid, other_grids = (16, 16), ((24, 16), (16, 32))  # As real pictures, in eights.
    without_a_gpu = ESSENTIALS

    @pytest.fixture(autouse=True)
    def _forget_convolutions(self):
        """Some tests run on the CPU's own, and others on the model of CUDA's."""
        convolution._experiment.cache_clear()

    def with_heads(self, sample, choose):
        return sample.with_config(attention_head_dim=choose([1, 2, 4]))
