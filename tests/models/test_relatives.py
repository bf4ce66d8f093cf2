"""Models with no family of their own, which hold known blocks or copies of them."""

import copy
import dataclasses

import pytest
import torch

from ditfuse.patching.patcher import patch, report, unpatch
from ditfuse.samples.denoisers import SAMPLES, Sample
from tests.models.rig import Rig, on_kernels, tensors_of
from tests.support.bits import assert_same_bits


def relative(family, class_name, more=lambda make, config: {}, **changes):
    """The family's sample as another class, which takes `more` keywords."""
    base = SAMPLES[family]

    def conditioning(make, config):
        return base.conditioning(make, config) | more(make, config)

    sample = dataclasses.replace(base, class_name=class_name, conditioning=conditioning)
    return sample.with_config(**changes)


def control_tokens(make, config):
    return {"controlnet_cond": make.tokens(config.in_channels)}


def control_picture(make, config):
    return {"controlnet_cond": make.picture(config.in_channels)}


def embedded_control(make, config):
    """SD3.5 large's ControlNet takes the tokens that the denoiser has embedded."""
    width = config.num_attention_heads * config.attention_head_dim
    return control_picture(make, config) | {"hidden_states": make.tokens(width)}


def framepack(make, config):
    counts = {"history_4x": 4, "history_2x": 2, "clean": 1}
    places = torch.arange(7 + make.grid[0], device=make.device)
    *past, now = places.split([*counts.values(), make.grid[0]])
    given = {"image_embeds": make.noise(3, config.image_proj_dim), "indices_latents": now}
    for name, own in zip(counts, past):
        size = (config.in_channels, len(own), 2 * make.grid[1], 2 * make.grid[2])
        given |= {f"latents_{name}": make.noise(*size), f"indices_latents_{name}": own}
    return given


def animate(make, config):
    size = config.motion_encoder_size
    return {
        "pose_hidden_states": make.video(config.latent_channels)[:, :, 1:],
        "face_pixel_values": make.noise(3, 4 * make.grid[0] - 7, size, size),
    }


def pixart(make, config):
    return {
        "hidden_states": make.picture(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
    }


def dit(make, config):
    side = config.sample_size
    labels = torch.arange(make.batch, device=make.device)
    return {"hidden_states": make.noise(config.in_channels, side, side), "class_labels": labels}


TWO_HEADS = {"num_attention_heads": 2}
RELATIVES = {
    "FLUX.1 ControlNet": relative("flux", "FluxControlNetModel", control_tokens),
    "Qwen-Image ControlNet": relative("qwen-image", "QwenImageControlNetModel", control_tokens),
    "SD3 ControlNet": relative("sd3", "SD3ControlNetModel", control_picture),
    "Framepack": relative(
        "hunyuan-video",
        "HunyuanVideoFramepackTransformer3DModel",
        framepack,
        has_image_proj=True,
        has_clean_x_embedder=True,
    ),
    "ChronoEdit": relative("wan", "ChronoEditTransformer3DModel"),
    "Wan Animate": relative(
        "wan",
        "WanAnimateTransformer3DModel",
        animate,
        image_dim=None,
        inject_face_latents_blocks=1,
        motion_encoder_size=8,
        motion_encoder_channel_sizes={"4": 8, "8": 8},
        face_encoder_hidden_dim=16,
    ),
    "PixArt": Sample(
        "PixArt",
        "PixArtTransformer2DModel",
        {"num_layers": 28, "caption_channels": 4096, "use_additional_conditions": False},
        (1, 64, 64),
        300,
        pixart,
        TWO_HEADS | {"cross_attention_dim": 144, "caption_channels": 32},
    ),
    "DiT": Sample(
        "DiT",
        "DiTTransformer2DModel",
        {"num_layers": 28},
        (1, 16, 16),
        1,
        dit,
        TWO_HEADS | {"sample_size": 8},
    ),
}
RELATIVES["SD3.5 large ControlNet"] = dataclasses.replace(
    RELATIVES["SD3 ControlNet"].with_config(joint_attention_dim=None, use_pos_embed=False),
    conditioning=lambda make, config: (
        embedded_control(make, config)
        | {"pooled_projections": make.noise(config.pooled_projection_dim)}
    ),
    narrow=TWO_HEADS,
)


@pytest.mark.parametrize("name", RELATIVES)
def test_same_bits_and_no_fallback(device, name):
    Rig(RELATIVES[name].small(), device).assert_all_fused()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", RELATIVES)
def test_published_width(name, batch):
    sample = RELATIVES[name].shallow(2)
    sample = dataclasses.replace(sample, grid=(min(sample.grid[0], 3), *sample.grid[1:]))
    Rig(sample, "cuda", batch=batch).assert_all_fused()


class ZImageWithControl:
    def __init__(self, device, sample, batch=2):
        self.rig = rig = Rig(sample, device, batch=batch)
        config = {key: rig.stock.config[key] for key in ("dim", "n_heads", "n_kv_heads")} | {
            "control_layers_places": [0, 1],
            "control_in_dim": 16,
            "n_refiner_layers": 1,
        }
        control = dataclasses.replace(sample, class_name="ZImageControlNetModel", config=config)
        control = control.model(rig.dtype, device)
        self.stock = rig.stock, control.from_transformer(control, rig.stock)
        self.denoiser, self.control = self.twins = copy.deepcopy(self.stock)

    def hints(self, control):
        x, t, captions = (self.rig.inputs[key] for key in ("x", "t", "cap_feats"))
        with on_kernels():
            return tensors_of(control(list(x), t, captions, list(0.5 * x)))

    def assert_all_fused(self):
        assert_same_bits(self.hints(patch(self.control)), self.hints(self.stock[1]))
        assert report(self.control).fused > 0 == report(self.control).fallback


def test_z_images_controlnet_has_no_fallback(device):
    ZImageWithControl(device, SAMPLES["z-image"].small()).assert_all_fused()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_z_images_controlnet_at_published_width(batch):
    ZImageWithControl("cuda", SAMPLES["z-image"].shallow(2), batch).assert_all_fused()


@pytest.mark.parametrize("first", [0, 1])
def test_shared_modules_stay_patched_until_both_models_are_unpatched(device, first):
    both = ZImageWithControl(device, SAMPLES["z-image"].small())
    shared = both.control.noise_refiner[0]
    assert shared is both.denoiser.noise_refiner[0]
    attributes = set(vars(shared))
    patch(both.denoiser), patch(both.control)
    unpatch(both.twins[first])
    assert set(vars(shared)) > attributes
    unpatch(both.twins[1 - first])
    assert set(vars(shared)) == attributes
