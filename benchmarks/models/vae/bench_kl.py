from dataclasses import replace
from typing import Any

import torch

from benchmarks.support.part_case import PartCase, ScaleCase, compile_decoder, decoding, encoding
from benchmarks.support.replay_case import ReplayCase
from ditfuse.models.vae import kl  # noqa: F401  It ties this file to its recipes.
from ditfuse.samples.autoencoders import AUTOENCODERS

VAE = AUTOENCODERS["flux2"]


def _tiled(dtype: torch.dtype) -> PartCase:
    """Stable Diffusion's VAE, with the tiles that its published configuration gives."""
    kl_sample = AUTOENCODERS["kl"]
    config = kl_sample.config | {"latent_channels": 4, "sample_size": 256}
    sample = replace(kl_sample, title="SD's VAE", config=config, latent_shape=(4, 96, 96))
    case = decoding(f"768² in tiles of 256², {str(dtype).removeprefix('torch.')}", sample, dtype)

    def build() -> Any:
        vae = case.build()
        vae.enable_tiling()
        return vae

    return replace(case, build=build)


CASES = [
    decoding("1024²", VAE, compile=compile_decoder),
    ScaleCase("FLUX.2's VAE, 1024² and 2048 × 5120", VAE, (256, 640)),
    ScaleCase(
        "The same VAE without its attention",
        replace(VAE, config={"mid_block_add_attention": False}),
        (256, 640),
    ),
    encoding("1024²", VAE),
    *map(_tiled, (torch.bfloat16, torch.float16, torch.float32)),
    ReplayCase.of(_tiled(torch.bfloat16)),
]
