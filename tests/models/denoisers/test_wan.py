import copy
import dataclasses

import pytest
import torch
from diffusers import WanPipeline

from ditfuse.models.denoisers import wan
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import ContextParallelContract, FamilyContract
from tests.models.rig import Rig
from tests.support.bits import assert_same_bits

TI2V = {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
I2V_14B = {
    "num_attention_heads": 40,
    "ffn_dim": 13824,
    "image_dim": 1280,
    "added_kv_proj_dim": 5120,
}


def per_token(rig):
    frames, height, width = rig.sample.grid
    return {"timestep": 1000 * torch.rand(2, frames * height * width, device=rig.device)}


class TestWan(FamilyContract, ContextParallelContract):
    family, sample = wan.FAMILY, SAMPLES["wan"]
    variants = ({}, {"cross_attn_norm": False})

    def test_a_timestep_for_each_token(self, rig):
        rig.assert_all_fused(**per_token(rig))

    def test_image_to_video(self, device):
        sample = self.sample.small().with_config(image_dim=32, added_kv_proj_dim=256)
        rig = Rig(dataclasses.replace(sample, text=512), device, batch=1)
        rig.assert_all_fused(encoder_hidden_states_image=rig.noise(1, 5, 32))

    def test_tables_cast_to_bf16(self, rig):
        torch.nn.Module.to(rig.stock, torch.bfloat16)
        rig.assert_all_fused()

    def test_no_norm_before_cross_attention(self, device):
        Rig(self.sample.small().with_config(cross_attn_norm=False), device).assert_all_fused()

    def test_both_transformers_of_a_pipeline(self, rig):
        second = copy.deepcopy(rig.stock)
        pipeline = patch(
            WanPipeline(None, None, None, None, transformer=rig.twin, transformer_2=second)
        )
        rig.assert_same()
        assert_same_bits(rig.run(second), rig.run(rig.stock))
        assert report(pipeline).fused == 2 * report(second).fused > 0

    @pytest.mark.gpu
    def test_ti2v_at_published_width(self):
        rig = Rig(
            dataclasses.replace(self.sample.shallow(1).with_config(**TI2V), grid=(7, 22, 40)),
            "cuda",
        )
        rig.assert_all_fused(**per_token(rig))

    @pytest.mark.gpu
    def test_i2v_14b_at_published_width(self):
        sample = dataclasses.replace(
            self.sample.shallow(1).with_config(**I2V_14B), grid=(5, 30, 52)
        )
        Rig(sample, "cuda").assert_all_fused()
