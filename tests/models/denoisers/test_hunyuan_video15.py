import pytest

from ditfuse.models.denoisers import hunyuan_video15
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestHunyuanVideo15(FamilyContract):
    family, sample = hunyuan_video15.FAMILY, SAMPLES["hunyuan-video15"]
    cacheable = False
    capturable = False
