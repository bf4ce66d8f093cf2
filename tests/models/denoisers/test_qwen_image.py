import copy
import dataclasses

import pytest
import torch

from ditfuse.models.denoisers import qwen_image
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import ContextParallelContract, FamilyContract
from tests.models.rig import Rig


class TestQwenImage(FamilyContract, ContextParallelContract):
    family, sample = qwen_image.FAMILY, SAMPLES["qwen-image"]
    variants = ({}, {"zero_cond_t": True})

    def editing(self, sample):
        return dataclasses.replace(sample.with_config(zero_cond_t=True), grid=(2, *sample.grid[1:]))

    def test_editing_picks_parameters_per_token(self, device, dtype):
        Rig(self.editing(self.sample.small()), device, dtype).assert_all_fused()

    def test_editing_with_one_timestep_for_two_latents(self, device):
        rig = Rig(self.editing(self.sample.small()), device)
        rig.assert_all_fused(timestep=rig.inputs["timestep"][:1])

    def test_controlnet_residuals_and_a_mask(self, rig):
        mask = torch.arange(8, device=rig.device) < torch.tensor([[5], [8]], device=rig.device)
        rig.assert_all_fused(
            encoder_hidden_states_mask=mask, controlnet_block_samples=[rig.noise(2, 12, 256)]
        )

    def test_a_hook_may_edit_the_tables_between_blocks(self, device):
        def turn(block, arguments, keywords):
            keywords["image_rotary_emb"][0].mul_(1j)

        def hook(model):
            model.transformer_blocks[1].register_forward_pre_hook(turn, with_kwargs=True)

        rig = Rig(self.sample.small().shallow(2), device)
        usual = rig.run(copy.deepcopy(rig.stock))[0]
        rig.enable(hook, "after")
        assert not torch.equal(rig.assert_same(), usual)

    def test_an_active_dropout_still_drops(self, rig):
        def drop(model):
            model.transformer_blocks[0].img_mlp.net[1].train().p = 1.0

        usual = rig.run(rig.stock)[0]
        rig.enable(drop, "after")
        assert not torch.equal(rig.assert_same(), usual)

    @pytest.mark.parametrize("name", ["img_mod", "img_mod.0", "txt_mod.0", "img_mod.1"])
    def test_a_hook_may_edit_the_modulations_input(self, rig, name):
        def hook(model):
            module = model.transformer_blocks[0].get_submodule(name)
            module.register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(2))

        usual = rig.run(rig.stock)[0]
        rig.enable(hook, "after")
        assert not torch.equal(rig.assert_same(), usual)

    @pytest.mark.parametrize(
        "edit",
        [
            lambda chain: chain.append(torch.nn.Tanh()),
            lambda chain: chain.add_module("0", torch.nn.Tanh()),
            lambda chain: chain.add_module("0", torch.nn.SiLU(inplace=True)),
        ],
        ids=["longer", "another activation", "in place"],
    )
    def test_a_changed_modulation_is_followed(self, rig, edit):
        usual = rig.run(rig.stock)[0]
        rig.enable(lambda model: edit(model.transformer_blocks[0].img_mod), "after")
        assert not torch.equal(rig.assert_same(), usual)

    def parallel_sample(self):
        return self.editing(self.sample.small())

    @pytest.mark.gpu
    def test_editing_at_published_width(self):
        Rig(self.editing(self.sample.shallow(2)), "cuda").assert_all_fused()
