from ditfuse.models import chroma
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ESSENTIALS, FamilyContract


class TestChroma(FamilyContract):
    family, sample = chroma.FAMILY, SAMPLES["chroma"]
    cacheable = capturable = False
    without_a_gpu = ESSENTIALS
