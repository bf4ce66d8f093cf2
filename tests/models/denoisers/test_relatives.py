"""Models with no family of their own keep the contract of the family whose blocks they hold."""

import pytest
import torch
from diffusers.models.embeddings import LabelEmbedding

from ditfuse.models.denoisers import (
    basic,
    flux,
    hunyuan_video,
    qwen_image,
    sd3,
    wan,
    z_image_control,
)
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.samples.relatives import RELATIVES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("smoke")
class RelativeContract(FamilyContract):
    test_the_demo = test_the_search_names_the_model_and_each_block = None


class TestFluxControlNet(RelativeContract):
    family, sample = flux.FAMILY, RELATIVES["flux-control"]


class TestQwenImageControlNet(RelativeContract):
    family, sample = qwen_image.FAMILY, RELATIVES["qwen-image-control"]


class TestSD3ControlNet(RelativeContract):
    family, sample = sd3.FAMILY, RELATIVES["sd3-control"]
    left_by_fusing = ("Attention: its processor is a FusedJointAttnProcessor2_0",)
    cacheable = False

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        return sample.with_config(num_attention_heads=heads, caption_projection_dim=64 * heads)


class TestSD35LargeControlNet(TestSD3ControlNet):
    sample = RELATIVES["sd3.5-control"]
    test_fused_projections = None  # Stock's fused processor fails without text.


class TestZImageControlNet(RelativeContract):
    family, sample = z_image_control.FAMILY, RELATIVES["z-image-control"]
    capturable = fuses_whole_model = cacheable = autocasts_other_weights = False
    test_layerwise_fp8_casting = None  # Stock's timestep embedder fails under it.

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        return sample.with_config(n_heads=heads, n_kv_heads=heads, dim=128 * heads)


class TestFramepack(RelativeContract):
    family, sample = hunyuan_video.FAMILY, RELATIVES["framepack"]
    capturable = fuses_whole_model = False


class TestChronoEdit(RelativeContract):
    family, sample = wan.FAMILY, RELATIVES["chrono-edit"]
    cacheable = capturable = False


class TestWanAnimate(RelativeContract):
    family, sample = wan.FAMILY, RELATIVES["wan-animate"]
    cacheable = False
    test_fp8_linears = None  # Stock's result is not finite with them.


class TestSD15(RelativeContract):
    family, sample = basic.FAMILY, RELATIVES["sd1.5"]
    unfused_in_training = ("ResnetBlock2D", "Downsample2D", "Upsample2D", "row_backward")
    cacheable = False
    left_by_fusing = ("Attention: its processor is a FusedAttnProcessor2_0",)
    first_grid, other_grids = (16, 16), ((24, 16), (16, 32))

    def with_heads(self, sample, choose):
        return sample.with_config(attention_head_dim=choose([1, 2, 4]))


class TestPixArt(RelativeContract):
    family, sample = basic.FAMILY, RELATIVES["pixart"]
    left_by_fusing = ("Attention: its processor is a FusedAttnProcessor2_0",)
    test_one_timestep_for_two_samples_stays_fused = None  # Stock needs one for each.

    def with_heads(self, sample, choose):
        heads = choose([1, 2, 3])
        return sample.with_config(num_attention_heads=heads, cross_attention_dim=72 * heads)


class TestDiT(RelativeContract):
    family, sample = basic.FAMILY, RELATIVES["dit"]
    fuses_whole_model = offloads_by_block = False
    compiler = "aot_eager"  # Each block embeds the timestep.

    @pytest.fixture(autouse=True)
    def _no_label_is_dropped_at_random(self, monkeypatch):
        monkeypatch.setattr(LabelEmbedding, "token_drop", lambda self, labels, forced: labels)


@pytest.mark.parametrize("first", [0, 1])
def test_shared_modules_stay_patched_until_both_models_are_unpatched(first):
    both = RELATIVES["z-image-control"].small().with_denoiser(torch.bfloat16, "cpu")
    shared = both[0].noise_refiner[0]
    assert shared is both[1].noise_refiner[0]
    attributes = set(vars(shared))
    patch(both[0]), patch(both[1])
    unpatch(both[first])
    assert set(vars(shared)) > attributes
    unpatch(both[1 - first])
    assert set(vars(shared)) == attributes
