import pytest

from ditfuse.models import hunyuan_video
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import FamilyContract
from tests.models.rig import Rig


class TestHunyuanVideo(FamilyContract):
    family, sample = hunyuan_video.FAMILY, SAMPLES["hunyuan-video"]

    def test_the_first_frame_takes_other_parameters(self, device):
        sample = self.sample.small().with_config(
            image_condition_type="token_replace", num_single_layers=2
        )
        Rig(sample, device).assert_all_fused()

    @pytest.mark.gpu
    def test_token_replace_at_published_width(self):
        Rig(
            self.sample.shallow(1).with_config(image_condition_type="token_replace"), "cuda"
        ).assert_all_fused()
