import copy

import pytest
import torch

from ditfuse.models.denoisers import basic
from ditfuse.models.parts import norms
from ditfuse.models.vae import kl, layers
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import Step, counting
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import on_kernels
from tests.support.bits import assert_same_bits


@pytest.mark.without_a_gpu("essential", "smoke")
class TestSDXL(FamilyContract):
    unfused_in_training = ("ResnetBlock2D", "Downsample2D", "Upsample2D")
    family, sample = basic.FAMILY, SAMPLES["sdxl"]
    cacheable = False
    left_by_fusing = ("Attention: its processor is a FusedAttnProcessor2_0",)
    first_grid, other_grids = (16, 16), ((24, 16), (16, 32))  # As real pictures, in eights.

    def with_heads(self, sample, choose):
        return sample.with_config(attention_head_dim=choose([1, 2, 4]))

    @pytest.mark.essential
    def test_a_block_that_is_added_deep_inside_is_fused_at_the_next_step(self, rig):
        def counted():
            with torch.no_grad(), backend("torch"), counting() as counts:
                assert_same_bits(rig.twin(**rig.inputs), rig.stock(**rig.inputs))
            return counts.fallback

        patch(rig.twin)
        first, extra = counted(), rig.stock.mid_block.attentions[0].transformer_blocks[0]
        for model in (rig.stock, rig.twin):
            model.mid_block.attentions[0].transformer_blocks.insert(0, copy.deepcopy(extra))
        attributes = [dict(vars(module)) for module in rig.twin.modules()]
        report(rig.twin)
        assert [dict(vars(module)) for module in rig.twin.modules()] == attributes
        assert counted() == first + 4

    @pytest.mark.essential
    def test_large_maps_put_off_their_glue(self, rig, monkeypatch):
        rig.assert_all_fused()
        usual = report(rig.twin, reset=True).fused
        monkeypatch.setattr(layers, "LARGE", 0)
        rig.assert_all_fused()
        assert report(rig.twin).fused > usual

    @pytest.mark.essential
    @pytest.mark.parametrize("part", [None, 0, 1, 2])
    def test_small_streams_leave_plain_norms_to_pytorch(self, rig, part, monkeypatch):
        def halve_every_third(model):
            for module in [] if part is None else list(model.modules())[part::3]:
                module.register_forward_hook(lambda _, x, y: y / 2 if torch.is_tensor(y) else y)

        def ops(model):
            with torch.no_grad(), backend("torch"), counting() as counts:
                assert_same_bits(model(**rig.inputs), rig.stock(**rig.inputs))
            return sum(n for reason, n in counts.reasons.items() if "'torch'" in reason)

        rig.enable(halve_every_third, "after")
        usual = ops(rig.twin)
        monkeypatch.setattr(norms, "current_step", lambda: Step("auto"))
        assert ops(rig.twin) < usual
        monkeypatch.setattr(norms, "current_step", lambda: Step("auto", replayable=True))
        assert ops(rig.twin) == usual

    @pytest.mark.essential
    def test_stocks_own_keywords_are_fused(self, rig):
        def calls(model):
            block, x = model.down_blocks[0], rig.noise(2, model.conv_in.out_channels, 4, 4)
            temb = rig.noise(2, block.resnets[0].time_emb_proj.in_features)
            with on_kernels():
                return [
                    block.resnets[0](input_tensor=x, temb=temb),
                    block.downsamplers[0](hidden_states=x),
                ]

        results = []
        for model in (rig.stock, patch(rig.twin)):
            torch.manual_seed(0)
            results.append(calls(model))
        assert_same_bits(*results)
        assert report(rig.twin).fused > 0 and report(rig.twin).reasons == {}

    @pytest.mark.essential
    @pytest.mark.parametrize("size", [(7, 9), (8, 5)])
    def test_an_upsampler_at_odd_sizes(self, rig, size, monkeypatch):
        monkeypatch.setattr(layers, "LARGE", 0)
        rig.assert_all_fused(sample=rig.noise(2, 4, *size))


def test_nearest_repeats_each_position_twice_wherever_the_recipe_assumes_it(device):
    for size in range(2, 1025):
        places = torch.arange(size, dtype=torch.float32, device=device)
        taken = torch.nn.functional.interpolate(places[None, None, None], (1, 2 * size - 1))
        assert kl._repeats_twice(size, 2 * size - 1)
        assert torch.equal(taken.flatten(), places.repeat_interleave(2)[:-1])
