import pytest

from ditfuse.models.text import clip
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.text.contract import LayersContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestCLIP(LayersContract):
    family, sample = clip.FAMILY, TEXT_ENCODERS["clip"]


@pytest.mark.without_a_gpu("smoke")
class TestCLIPWithProjection(LayersContract):
    family, sample = clip.FAMILY, TEXT_ENCODERS["clip-g"]
