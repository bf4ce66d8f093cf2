import pytest

from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig

pytest.importorskip("diffusers.models.transformers.transformer_flux3", exc_type=ModuleNotFoundError)

from ditfuse.models.denoisers import flux3


@pytest.mark.without_a_gpu("essential", "smoke")
class TestFlux3(FamilyContract):
    family, sample = flux3.FAMILY, SAMPLES["flux3"]
    cacheable = False
    variants = ({}, {"flow_map": True})

    @pytest.mark.essential
    def test_editing_with_a_flow_map(self, device):
        rig = Rig(self.sample.small().with_config(flow_map=True), device)
        rig.assert_all_fused(
            image_cond_hidden_states=rig.noise(2, 5, 128), image_cond_ids=rig.inputs["img_ids"][:5]
        )
