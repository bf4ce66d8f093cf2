"""Each family at its published size and at a small one, with seeded random weights and inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.samples.weights import seeded

Config = dict[str, Any]
Grid = tuple[int, int, int]
"""Frames, height and width, in tokens."""


class Maker:
    """Makes the inputs of one batch."""

    def __init__(
        self, batch: int, grid: Grid, text: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.batch, self.grid, self.text, self.dtype, self.device = batch, grid, text, dtype, device
        self._generator = torch.Generator().manual_seed(1)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, generator=self._generator).to(
            self.device, self.dtype
        )

    def tokens(self, channels: int) -> Tensor:
        return self.noise(math.prod(self.grid), channels)

    def video(self, channels: int) -> Tensor:
        """Latents that 2 × 2 patches turn into the grid."""
        return self.noise(channels, self.grid[0], 2 * self.grid[1], 2 * self.grid[2])

    def constant(self, value: float) -> Tensor:
        return torch.full((self.batch,), value, device=self.device)

    def ids(self, *sizes: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, sizes)).to(self.device)

    def text_mask(self) -> Tensor:
        """Each sample's prompt is a token shorter than the one before."""
        lengths = self.text - 1 - torch.arange(self.batch)
        return (torch.arange(self.text) < lengths[:, None]).to(self.device)


def _flux2(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "img_ids": make.ids(*make.grid, 1).expand(make.batch, -1, -1),
        "txt_ids": make.ids(1, 1, 1, make.text).expand(make.batch, -1, -1),
        "guidance": make.constant(4.0) if config.guidance_embeds else None,
    }


def _flux(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "pooled_projections": make.noise(config.pooled_projection_dim),
        "img_ids": make.ids(*make.grid),
        "txt_ids": make.ids(make.text, 1, 1),
        "guidance": make.constant(3.5),
    }


def _qwen_image(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.tokens(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "img_shapes": [[(1, *make.grid[1:])] * make.grid[0]] * make.batch,
    }


def _wan(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.video(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.text_dim),
        "encoder_hidden_states_image": make.noise(make.text // 2, config.image_dim)
        if config.image_dim
        else None,
    }


def _z_image(make: Maker, config: Any) -> Config:
    return {
        "x": make.video(config.in_channels),
        "cap_feats": list(make.noise(make.text, config.cap_feat_dim)),
    }


def _sd3(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.video(config.in_channels)[:, :, 0],
        "encoder_hidden_states": make.noise(make.text, config.joint_attention_dim),
        "pooled_projections": make.noise(config.pooled_projection_dim),
    }


def _hunyuan_video(make: Maker, config: Any) -> Config:
    return {
        "hidden_states": make.video(config.in_channels),
        "encoder_hidden_states": make.noise(make.text, config.text_embed_dim),
        "encoder_attention_mask": make.text_mask(),
        "pooled_projections": make.noise(config.pooled_projection_dim),
        "guidance": make.constant(6000.0),
    }


def _ltx2(make: Maker, config: Any) -> Config:
    audio_tokens = 8 * make.grid[0]
    return {
        "hidden_states": make.tokens(config.in_channels),
        "audio_hidden_states": make.noise(audio_tokens, config.audio_in_channels),
        "encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "audio_encoder_hidden_states": make.noise(make.text, config.caption_channels),
        "encoder_attention_mask": make.text_mask(),
        "sigma": make.constant(500.0),
        "audio_num_frames": audio_tokens,
        **dict(zip(("num_frames", "height", "width"), make.grid)),
    }


@dataclass(frozen=True)
class Sample:
    """A model's configuration, the size of its input, and how it is called."""

    title: str
    class_name: str
    config: Config
    grid: Grid
    text: int
    conditioning: Callable[[Maker, Any], Config]
    narrow: Config = field(repr=False)
    time_scale: float = 1000.0
    latent_key: str = "hidden_states"
    time_key: str = "timestep"

    def with_config(self, **changes: object) -> "Sample":
        return replace(self, config=self.config | changes)

    def shallow(self, blocks: int) -> "Sample":
        """The same width, with that many blocks of each kind."""
        return self.with_config(
            **{key: blocks for key in self.config if key.endswith("layers") and key[0] == "n"}
        )

    def small(self) -> "Sample":
        """Two heads of the real size and a few tokens, for a CPU."""
        grid = (min(self.grid[0], 2), 3, 4 if self.grid[0] == 1 else 2)
        return replace(
            self.shallow(1).with_config(**self.narrow),
            title=f"A small {self.title}",
            grid=grid,
            text=8,
        )

    def model(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        import diffusers

        return seeded(lambda: getattr(diffusers, self.class_name)(**self.config), dtype, device)

    def inputs(
        self, model: Any, dtype: torch.dtype, device: torch.device | str, batch: int = 1
    ) -> Config:
        """The keywords of one step, halfway through the denoising."""
        make = Maker(batch, self.grid, self.text, dtype, torch.device(device))
        timestep = make.constant(0.5 * self.time_scale)
        return {
            **self.conditioning(make, model.config),
            self.time_key: timestep,
            "return_dict": False,
        }

    def predict(self, model: nn.Module, inputs: Config, latents: Tensor, sigma: Tensor) -> Tensor:
        timestep = (sigma * self.time_scale).expand(len(latents))
        prediction = model(**inputs | {self.latent_key: latents, self.time_key: timestep})[0]
        return torch.stack(prediction) if isinstance(prediction, list) else prediction


_TWO_HEADS = {"num_attention_heads": 2}
SAMPLES = {
    "flux2": Sample(
        "FLUX.2 klein 4B",
        "Flux2Transformer2DModel",
        {
            "num_attention_heads": 24,
            "num_layers": 5,
            "num_single_layers": 20,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
        (1, 64, 64),
        512,
        _flux2,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "flux": Sample(
        "FLUX.1",
        "FluxTransformer2DModel",
        {"num_layers": 19, "num_single_layers": 38, "guidance_embeds": True},
        (1, 64, 64),
        512,
        _flux,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "qwen-image": Sample(
        "Qwen-Image",
        "QwenImageTransformer2DModel",
        {"num_layers": 60},
        (1, 64, 64),
        128,
        _qwen_image,
        _TWO_HEADS | {"joint_attention_dim": 32},
        time_scale=1.0,
    ),
    "wan": Sample(
        "Wan 2.1 1.3B",
        "WanTransformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
        (21, 30, 52),
        512,
        _wan,
        _TWO_HEADS | {"ffn_dim": 384, "text_dim": 32, "rope_max_seq_len": 32},
    ),
    "z-image": Sample(
        "Z-Image",
        "ZImageTransformer2DModel",
        {"n_layers": 30, "n_refiner_layers": 2},
        (1, 64, 64),
        128,
        _z_image,
        {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32},
        time_scale=1.0,
        latent_key="x",
        time_key="t",
    ),
    "sd3": Sample(
        "SD3.5 large",
        "SD3Transformer2DModel",
        {
            "num_attention_heads": 38,
            "num_layers": 38,
            "caption_projection_dim": 2432,
            "qk_norm": "rms_norm",
            "pos_embed_max_size": 64,
        },
        (1, 64, 64),
        333,
        _sd3,
        _TWO_HEADS
        | {
            "num_layers": 2,
            "caption_projection_dim": 128,
            "joint_attention_dim": 32,
            "pos_embed_max_size": 8,
        },
    ),
    "hunyuan-video": Sample(
        "HunyuanVideo",
        "HunyuanVideoTransformer3DModel",
        {"num_layers": 20, "num_single_layers": 40, "num_refiner_layers": 2},
        (16, 20, 32),
        256,
        _hunyuan_video,
        _TWO_HEADS | {"text_embed_dim": 32},
    ),
    "ltx2": Sample(
        "LTX-2",
        "LTX2VideoTransformer3DModel",
        {"num_layers": 48, "rope_type": "split"},
        (16, 16, 24),
        1024,
        _ltx2,
        _TWO_HEADS
        | {
            "audio_num_attention_heads": 2,
            "cross_attention_dim": 256,
            "audio_cross_attention_dim": 128,
            "caption_channels": 32,
        },
    ),
}
