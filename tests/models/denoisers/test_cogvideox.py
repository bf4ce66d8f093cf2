import pytest

from ditfuse.models.denoisers import cogvideox
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig


@pytest.mark.without_a_gpu("smoke")
class TestCogVideoX(FamilyContract):
    family, sample = cogvideox.FAMILY, SAMPLES["cogvideox"]
    cacheable = False
    unfused_in_training = ("Attention",)
    left_by_fusing = ("Attention: its processor is a FusedCogVideoXAttnProcessor2_0",)
    variants = ({}, {"use_rotary_positional_embeddings": False, "max_text_seq_length": 8})

    @pytest.mark.smoke
    def test_without_rotations(self, device):
        Rig(self.sample.small().with_config(**self.variants[1]), device).assert_all_fused()
