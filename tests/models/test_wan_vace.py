from ditfuse.models import wan_vace
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ESSENTIALS, FamilyContract


class TestWanVACE(FamilyContract):
    family, sample = wan_vace.FAMILY, SAMPLES["wan-vace"]
    without_a_gpu = ESSENTIALS
