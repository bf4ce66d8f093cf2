import pytest

from ditfuse.models.denoisers import chroma
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestChroma(FamilyContract):
    family, sample = chroma.FAMILY, SAMPLES["chroma"]
    cacheable = capturable = False
