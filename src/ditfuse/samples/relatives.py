"""Models with no family of their own, which hold known blocks or copies of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from ditfuse.samples.calls import Config, Maker, unet
from ditfuse.samples.denoisers import SAMPLES, Sample

_Z_WIDTHS: Config = {"dim": 3840, "n_heads": 30, "n_kv_heads": 30}


def _relative(
    family: str,
    title: str,
    class_name: str,
    more: Callable[[Maker, Any], Config] = lambda make, config: {},
    **changes: object,
) -> Sample:
    """The family's sample as another class, which takes `more` keywords."""
    base = SAMPLES[family]

    def conditioning(make: Maker, config: Any) -> Config:
        return base.conditioning(make, config) | more(make, config)

    sample = replace(base, title=title, class_name=class_name, conditioning=conditioning)
    return sample.with_config(**changes)


def _control_tokens(make: Maker, config: Any) -> Config:
    return {"controlnet_cond": make.tokens(config.in_channels)}


def _control_picture(make: Maker, config: Any) -> Config:
    return {"controlnet_cond": make.picture(config.in_channels)}


def _embedded_control(make: Maker, config: Any) -> Config:
    """SD3.5 large's ControlNet takes the tokens that the denoiser has embedded."""
    return _control_picture(make, config) | {
        "hidden_states": make.tokens(config.num_attention_heads * config.attention_head_dim),
        "pooled_projections": make.noise(config.pooled_projection_dim),
    }


def _framepack(make: Maker, config: Any) -> Config:
    counts = {"history_4x": 4, "history_2x": 2, "clean": 1}
    places = torch.arange(7 + make.grid[0], device=make.device)
    *past, now = places.split([*counts.values(), make.grid[0]])
    given = {"image_embeds": make.noise(3, config.image_proj_dim), "indices_latents": now}
    for name, own in zip(counts, past):
        size = (config.in_channels, len(own), 2 * make.grid[1], 2 * make.grid[2])
        given |= {f"latents_{name}": make.noise(*size), f"indices_latents_{name}": own}
    return given


def _animate(make: Maker, config: Any) -> Config:
    size = config.motion_encoder_size
    return {
        "pose_hidden_states": make.video(config.latent_channels)[:, :, 1:],
        "face_pixel_values": make.noise(3, 4 * make.grid[0] - 7, size, size),
    }


def _pixart(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.picture(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
    }


def _dit(make: Maker, config: Any) -> Config:
    side = config.sample_size
    labels = torch.arange(make.batch, device=make.device)
    return {"hidden_states": make.noise(config.in_channels, side, side), "class_labels": labels}


@dataclass(frozen=True)
class _ZImageControl(Sample):
    """It has a denoiser's configuration, because it borrows that denoiser's embedders."""

    def with_denoiser(self, dtype: torch.dtype, device: torch.device | str) -> tuple[Any, Any]:
        config = {key: self.config[key] for key in _Z_WIDTHS} | {
            "control_layers_places": [*range(self.config["n_layers"])],
            "control_in_dim": 16,
            "n_refiner_layers": self.config["n_refiner_layers"],
        }
        control = Sample.model(replace(self, config=config), dtype, device)
        control.gradient_checkpointing = False  # Stock reads it, but does not set it.
        denoiser = SAMPLES["z-image"].with_config(**self.config).model(dtype, device)
        return denoiser, control.from_transformer(control, denoiser)

    def model(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        return self.with_denoiser(dtype, device)[1]

    def inputs(
        self, model: Any, dtype: torch.dtype, device: torch.device | str, batch: int = 1
    ) -> Config:
        config = SimpleNamespace(in_channels=16, cap_feat_dim=model.cap_embedder[1].in_features)
        given = super().inputs(SimpleNamespace(config=config), dtype, device, batch)
        del given["return_dict"]
        return given | {"control_context": [0.5 * x for x in given["x"]]}


_TWO_HEADS = {"num_attention_heads": 2}
_WAN_14B: Config = {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40}
_SD3_CONTROL = _relative("sd3", "SD3's ControlNet", "SD3ControlNetModel", _control_picture)
RELATIVES = {
    "flux-control": _relative(
        "flux", "FLUX.1's ControlNet", "FluxControlNetModel", _control_tokens
    ),
    "qwen-image-control": _relative(
        "qwen-image", "Qwen-Image's ControlNet", "QwenImageControlNetModel", _control_tokens
    ),
    "sd3-control": _SD3_CONTROL.with_config(num_attention_heads=24, caption_projection_dim=1536),
    "sd3.5-control": replace(
        _SD3_CONTROL.with_config(joint_attention_dim=None, use_pos_embed=False),
        title="SD3.5 large's ControlNet",
        conditioning=_embedded_control,
        narrow=_TWO_HEADS,
    ),
    "z-image-control": _ZImageControl(
        **vars(_relative("z-image", "Z-Image's ControlNet", "ZImageControlNetModel", **_Z_WIDTHS))
    ),
    "framepack": _relative(
        "hunyuan-video",
        "Framepack",
        "HunyuanVideoFramepackTransformer3DModel",
        _framepack,
        has_image_proj=True,
        has_clean_x_embedder=True,
    ),
    "chrono-edit": replace(
        _relative("wan", "ChronoEdit", "ChronoEditTransformer3DModel", **_WAN_14B),
        grid=(2, 45, 80),
    ),
    "wan-animate": replace(
        _relative(
            "wan",
            "Wan Animate",
            "WanAnimateTransformer3DModel",
            _animate,
            **_WAN_14B,
            image_dim=None,
            inject_face_latents_blocks=1,
            # No recipe covers the encoders of the face, so they are small.
            motion_encoder_size=8,
            motion_encoder_channel_sizes={"4": 8, "8": 8},
            face_encoder_hidden_dim=16,
        ),
        grid=(6, 30, 52),
    ),
    "sd1.5": replace(
        SAMPLES["sdxl"],
        title="SD 1.5",
        config={"cross_attention_dim": 768},
        grid=(1, 32, 32),
        conditioning=unet,
    ),
    "pixart": Sample(
        "PixArt",
        "PixArtTransformer2DModel",
        {"num_layers": 28, "caption_channels": 4096, "use_additional_conditions": False},
        (1, 64, 64),
        300,
        _pixart,
        _TWO_HEADS | {"cross_attention_dim": 144, "caption_channels": 32},
    ),
    "dit": Sample(
        "DiT",
        "DiTTransformer2DModel",
        {"num_layers": 28},
        (1, 16, 16),
        1,
        _dit,
        _TWO_HEADS | {"sample_size": 8, "num_layers": 2},
    ),
}
