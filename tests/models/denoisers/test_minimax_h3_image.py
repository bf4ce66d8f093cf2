import pytest

from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract

pytest.importorskip(
    "diffusers.models.transformers.transformer_minimax_h3_image", exc_type=ModuleNotFoundError
)

from ditfuse.models.denoisers import minimax_h3  # noqa: F401  It ties this file to its recipes.


@pytest.mark.without_a_gpu("essential", "smoke")
class TestMiniMaxH3Image(FamilyContract):
    family, sample = family_in(TABLE["minimax_h3_image"]), SAMPLES["minimax-h3-image"]
    cacheable = False
