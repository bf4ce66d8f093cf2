"""Each VAE at its published size and at a small one, with seeded random weights and inputs."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ditfuse.samples.calls import Config
from ditfuse.samples.weights import seeded

Shape = tuple[int, ...]
"""Of one sample: channels, frames if it has any, height and width."""


@dataclass(frozen=True)
class Autoencoder:
    title: str
    class_name: str
    config: Config
    latent_shape: Shape
    pixel_shape: Shape
    narrow: tuple[Config, Shape, Shape] = field(repr=False)

    def small(self) -> "Autoencoder":
        """Few channels and positions, for a CPU."""
        config, latents, pixels = self.narrow
        return replace(self, config=self.config | config, latent_shape=latents, pixel_shape=pixels)

    def model(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        import diffusers

        return seeded(lambda: getattr(diffusers, self.class_name)(**self.config), dtype, device)


def noise(shape: Shape, dtype: torch.dtype, device: torch.device | str, batch: int = 1) -> Tensor:
    generator = torch.Generator(device).manual_seed(1)
    return torch.randn(batch, *shape, generator=generator, device=device).to(dtype)


def _levels(*channels: int) -> Config:
    return {
        "block_out_channels": channels,
        "down_block_types": ("DownEncoderBlock2D",) * len(channels),
        "up_block_types": ("UpDecoderBlock2D",) * len(channels),
    }


def _dc_blocks(plain: int, attending: int) -> Config:
    kinds = ("ResBlock",) * plain + ("EfficientViTBlock",) * attending
    return {"encoder_block_types": kinds, "decoder_block_types": kinds}


_NARROW_KL = _levels(8, 16) | {"layers_per_block": 1, "norm_num_groups": 4, "latent_channels": 4}
_NARROW_WAN = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [True, True],
}
_NARROW_H3 = {
    "latent_channels": 4,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "spatial_downsample_factors": (2, 2),
    "temporal_downsample_factors": (2, 2),
    "norm_num_groups": 4,
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_ffn_mult": 1,
}
_WAN_2_2 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
_NARROW_HUNYUAN = {
    "latent_channels": 4,
    "block_out_channels": (8, 8, 16, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_NARROW_HUNYUAN_1_5 = {
    "latent_channels": 4,
    "block_out_channels": (8, 16, 16),
    "layers_per_block": 1,
    "spatial_compression_ratio": 4,
    "temporal_compression_ratio": 2,
}
_NARROW_COGVIDEOX = {
    "latent_channels": 4,
    "block_out_channels": (8, 8, 16),
    "down_block_types": ("CogVideoXDownBlock3D",) * 3,
    "up_block_types": ("CogVideoXUpBlock3D",) * 3,
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_NARROW_DC = (
    _dc_blocks(1, 1)
    | {
        f"{part}_{key}": value
        for part in ("encoder", "decoder")
        for key, value in (
            ("block_out_channels", (8, 16)),
            ("layers_per_block", (1, 1)),
            ("qkv_multiscales", ((), (3,))),
        )
    }
    | {"latent_channels": 4, "attention_head_dim": 4}
)
_NARROW_LTX = {
    "latent_channels": 4,
    "block_out_channels": (8, 16),
    "down_block_types": ("LTXVideoDownBlock3D",) * 2,
    "decoder_block_out_channels": (8, 16),
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, False),
    "decoder_spatio_temporal_scaling": (True, False),
    "decoder_inject_noise": (False,) * 3,
    "downsample_type": ("conv",) * 2,
    "upsample_residual": (False,) * 2,
    "upsample_factor": (1, 1),
    "patch_size": 2,
}
_NARROW_LTX2 = {
    "latent_channels": 4,
    "block_out_channels": (16,),
    "down_block_types": ("LTX2VideoDownBlock3D",),
    "decoder_block_out_channels": (16,),
    "layers_per_block": (1, 1),
    "decoder_layers_per_block": (1, 1),
    "spatio_temporal_scaling": (True,),
    "decoder_spatio_temporal_scaling": (True,),
    "decoder_inject_noise": (False, False),
    "downsample_type": ("spatiotemporal",),
    "upsample_type": ("spatiotemporal",),
    "upsample_residual": (True,),
    "upsample_factor": (2,),
    "patch_size": 2,
}

AUTOENCODERS = {
    "kl": Autoencoder(
        "FLUX.1's and SD3's VAE",
        "AutoencoderKL",
        _levels(128, 256, 512, 512) | {"layers_per_block": 2, "latent_channels": 16},
        (16, 128, 128),
        (3, 1024, 1024),
        (_NARROW_KL, (4, 5, 6), (3, 10, 12)),
    ),
    "flux2": Autoencoder(
        "FLUX.2's VAE",
        "AutoencoderKLFlux2",
        {},
        (32, 128, 128),
        (3, 1024, 1024),
        (_NARROW_KL, (4, 5, 6), (3, 10, 12)),
    ),
    "wan": Autoencoder(
        "Wan 2.1's VAE",
        "AutoencoderKLWan",
        {},
        (16, 21, 60, 104),
        (3, 81, 480, 832),
        (_NARROW_WAN | {"scale_factor_spatial": 4}, (4, 3, 2, 3), (3, 9, 8, 12)),
    ),
    "wan2.2": Autoencoder(
        "Wan 2.2's VAE",
        "AutoencoderKLWan",
        _WAN_2_2,
        (48, 13, 44, 80),
        (3, 49, 704, 1280),
        (
            _NARROW_WAN | {"decoder_base_dim": 8, "scale_factor_spatial": 8},
            (4, 2, 2, 3),
            (3, 5, 16, 24),
        ),
    ),
    "qwen-image": Autoencoder(
        "Qwen-Image's VAE",
        "AutoencoderKLQwenImage",
        {},
        (16, 1, 128, 128),
        (3, 1, 1024, 1024),
        (_NARROW_WAN, (4, 1, 3, 4), (3, 1, 12, 16)),
    ),
    "qwen-image-2.1": Autoencoder(
        "Qwen-Image 2.1's VAE",
        "AutoencoderKLQwenImage21",
        {},
        (64, 1, 64, 64),
        (4, 1, 1024, 1024),
        (
            _NARROW_WAN | {"decoder_base_dim": 8, "scale_factor_spatial": 4},
            (4, 1, 3, 4),
            (4, 1, 12, 16),
        ),
    ),
    "minimax-h3": Autoencoder(
        "MiniMax-H3's video VAE",
        "AutoencoderKLMiniMaxH3",
        {},
        (24, 37, 34, 60),
        (3, 17, 544, 960),
        (_NARROW_H3 | {"clip_length": 5, "token_drop": 1}, (4, 4, 2, 3), (3, 5, 8, 12)),
    ),
    "minimax-h3-image": Autoencoder(
        "MiniMax-H3's image VAE",
        "AutoencoderKLMiniMaxH3Image",
        {},
        (24, 64, 64),
        (3, 1024, 1024),
        (_NARROW_H3, (4, 3, 4), (3, 12, 16)),
    ),
    "hunyuan-video": Autoencoder(
        "HunyuanVideo's VAE",
        "AutoencoderKLHunyuanVideo",
        {},
        (16, 5, 40, 64),
        (3, 17, 320, 512),
        (_NARROW_HUNYUAN, (4, 2, 1, 2), (3, 5, 8, 16)),
    ),
    "hunyuan-video15": Autoencoder(
        "HunyuanVideo 1.5's VAE",
        "AutoencoderKLHunyuanVideo15",
        {},
        (32, 5, 30, 53),
        (3, 17, 480, 848),
        (_NARROW_HUNYUAN_1_5, (4, 2, 2, 3), (3, 3, 8, 12)),
    ),
    "cogvideox": Autoencoder(
        "CogVideoX's VAE",
        "AutoencoderKLCogVideoX",
        {},
        (16, 5, 60, 90),
        (3, 17, 480, 720),
        (_NARROW_COGVIDEOX, (4, 5, 2, 3), (3, 17, 8, 12)),
    ),
    "dc": Autoencoder(
        "Sana's DC-AE",
        "AutoencoderDC",
        _dc_blocks(3, 3) | {"upsample_block_type": "interpolate", "downsample_block_type": "Conv"},
        (32, 32, 32),
        (3, 1024, 1024),
        (_NARROW_DC, (4, 4, 5), (3, 8, 10)),
    ),
    "ltx": Autoencoder(
        "LTX-Video's VAE",
        "AutoencoderKLLTXVideo",
        {},
        (128, 16, 16, 22),
        (3, 121, 512, 704),
        (_NARROW_LTX, (4, 2, 3, 4), (3, 3, 12, 16)),
    ),
    "ltx2": Autoencoder(
        "LTX-2's VAE",
        "AutoencoderKLLTX2Video",
        {},
        (128, 16, 16, 24),
        (3, 121, 512, 768),
        (_NARROW_LTX2, (4, 2, 3, 4), (3, 3, 12, 16)),
    ),
}
