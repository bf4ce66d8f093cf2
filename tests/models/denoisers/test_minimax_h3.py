import pytest

from ditfuse.models.denoisers import minimax_h3
from ditfuse.patching.patcher import patch
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("essential", "smoke")
class TestMiniMaxH3(FamilyContract):
    family, sample = minimax_h3.FAMILY, SAMPLES["minimax-h3"]
    cacheable = False

    @pytest.mark.cpu_only("an assertion on a GPU ends its process")
    def test_an_index_out_of_range_raises_as_in_stock(self, rig):
        for model in (rig.stock, patch(rig.twin)):
            with pytest.raises(IndexError, match="out of range"):
                rig.run(model, timestep=rig.inputs["timestep"][:1])
