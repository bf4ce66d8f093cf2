import pytest

from benchmarks.support.families import family_of
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract

pytest.importorskip(
    "diffusers.models.transformers.transformer_minimax_h3_image", exc_type=ModuleNotFoundError
)

from ditfuse.models.denoisers import minimax_h3


@pytest.mark.without_a_gpu("essential", "smoke")
class TestMiniMaxH3Image(FamilyContract):
    family, sample = family_of("minimax_h3_image", minimax_h3), SAMPLES["minimax-h3-image"]
    cacheable = False
