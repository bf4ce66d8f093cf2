import pytest

from ditfuse.models.denoisers import flux_like  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.search import family_in
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("smoke")
class TestLongCatImage(FamilyContract):
    family, sample = family_in(TABLE["longcat_image"]), SAMPLES["longcat-image"]
    cacheable = fuses_whole_model = False


@pytest.mark.without_a_gpu("smoke")
class TestOvisImage(FamilyContract):
    family, sample = family_in(TABLE["ovis_image"]), SAMPLES["ovis-image"]
    cacheable = fuses_whole_model = False


@pytest.mark.without_a_gpu("smoke")
class TestFibo(FamilyContract):
    family, sample = family_in(TABLE["bria_fibo"]), SAMPLES["fibo"]
    cacheable = fuses_whole_model = False

    @pytest.mark.smoke
    def test_a_mask(self, rig):
        mask = rig.noise(2, 1, 20, 20)
        rig.assert_all_fused(joint_attention_kwargs={"attention_mask": mask})
