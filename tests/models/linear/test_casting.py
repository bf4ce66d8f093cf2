import pytest
import torch
from diffusers.hooks.layerwise_casting import apply_layerwise_casting_hook

from ditfuse.models.linear.casting import FAMILY
from ditfuse.patching.reporting import report
from tests.models.linear.contract import Contract

pytestmark = pytest.mark.without_a_gpu


class TestLayerwiseCasting(Contract):
    recipes, op = FAMILY.parts, "dequantise"

    def convert(self, model, names):
        for name in names:
            layer = model.get_submodule(name)
            apply_layerwise_casting_hook(layer, torch.float8_e4m3fn, torch.bfloat16, False)

    @pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2])
    def test_nothing_is_cast_back(self, rig, storage):
        rig.enable(lambda model: model.enable_layerwise_casting(storage, torch.bfloat16), "before")
        stored = [weight.data for weight in rig.twin.parameters()]
        rig.assert_same()
        assert [w.data_ptr() for w in rig.twin.parameters()] == [w.data_ptr() for w in stored]

    def test_a_call_that_raises_leaves_what_stock_leaves(self, rig):
        rig.enable(lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn), "after")
        for model in (rig.stock, rig.twin):
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                rig.run(model, encoder_hidden_states=rig.noise(2, 8, 7))
            model.context_embedder.weight.data *= 2
        rig.assert_same(), rig.assert_same()
        assert report(rig.twin).reasons == {}
