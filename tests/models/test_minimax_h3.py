from ditfuse.models import minimax_h3
from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ESSENTIALS, FamilyContract


class TestMiniMaxH3(FamilyContract):
    family, sample = minimax_h3.FAMILY, SAMPLES["minimax-h3"]
    cacheable = False
    without_a_gpu = ESSENTIALS
