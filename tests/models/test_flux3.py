import pytest

from ditfuse.samples.denoisers import SAMPLES
from tests.models.contract import ESSENTIALS, FamilyContract
from tests.models.rig import Rig

flux3 = pytest.importorskip("ditfuse.models.flux3", exc_type=ImportError)


class TestFlux3(FamilyContract):
    family, sample = flux3.FAMILY, SAMPLES["flux3"]
    cacheable = False
    without_a_gpu = (*ESSENTIALS, "editing")
    variants = ({}, {"flow_map": True})

    def test_editing_with_a_flow_map(self, device):
        rig = Rig(self.sample.small().with_config(flow_map=True), device)
        rig.assert_all_fused(
            image_cond_hidden_states=rig.noise(2, 5, 128), image_cond_ids=rig.inputs["img_ids"][:5]
        )
