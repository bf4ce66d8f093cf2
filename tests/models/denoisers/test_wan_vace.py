import pytest

from ditfuse.models.denoisers import wan_vace
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestWanVACE(FamilyContract):
    family, sample = wan_vace.FAMILY, SAMPLES["wan-vace"]
