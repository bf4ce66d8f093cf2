import pytest

from ditfuse.models import chroma
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestChroma(FamilyContract):
    family, sample = chroma.FAMILY, SAMPLES["chroma"]
    cacheable = capturable = False
