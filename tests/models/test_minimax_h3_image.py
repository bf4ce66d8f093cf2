import pytest

from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ESSENTIALS, FamilyContract

minimax_h3_image = pytest.importorskip("ditfuse.models.minimax_h3_image", exc_type=ImportError)


class TestMiniMaxH3Image(FamilyContract):
    family, sample = minimax_h3_image.FAMILY, SAMPLES["minimax-h3-image"]
    cacheable = False
    without_a_gpu = ESSENTIALS
