import pytest

from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import FamilyContract

pytest.importorskip(
    "diffusers.models.transformers.transformer_minimax_h3_image", exc_type=ModuleNotFoundError
)

from ditfuse.models import minimax_h3_image


@pytest.mark.without_a_gpu("essential", "smoke")
class TestMiniMaxH3Image(FamilyContract):
    family, sample = minimax_h3_image.FAMILY, SAMPLES["minimax-h3-image"]
    cacheable = False
