"""HunyuanVideo's VAE. As in `kl`, the blocks between the resnets are left to stock's code."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_hunyuan_video as stock
from torch import Tensor

from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.layers import layer, pad, through, through_each
from ditfuse.models.vae.maps import UPSAMPLE, Map
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined


@layer(stock, "HunyuanVideoEncoder3D", reviewed="c3adc1ea")
def encoder(module: Any, x: Map) -> None:
    through_each(x, module.conv_in, *module.down_blocks, module.mid_block)
    through_each(x, module.conv_norm_out, module.conv_act, module.conv_out)


@layer(stock, "HunyuanVideoDecoder3D", reviewed="3ecf89dc")
def decoder(module: Any, x: Map) -> None:
    through_each(x, module.conv_in, module.mid_block, *module.up_blocks)
    through_each(x, module.conv_norm_out, module.conv_act, module.conv_out)


@layer(stock, "HunyuanVideoResnetBlockCausal3D", reviewed="9a809097")
def resnet_block(block: Any, x: Map) -> None:
    x.follow(Tensor.contiguous)
    skip = x.branch()
    through_each(x, block.norm1, block.nonlinearity, block.conv1)
    through_each(x, block.norm2, block.nonlinearity, block.dropout, block.conv2)
    through_each(skip, block.conv_shortcut)
    x.add(skip)


def padded_convolution(module: Any, x: Map) -> None:
    pad(x, module.time_causal_padding, module.pad_mode)
    through(module.conv, x)


causal_convolution = layer(stock, "HunyuanVideoCausalConv3d", reviewed="29b54132")(
    padded_convolution
)


def _doubled(x: Tensor, factors: tuple[float, ...]) -> Tensor:
    """The first frame stays single."""
    first = F.interpolate(x[:, :, 0], scale_factor=factors[1:]).unsqueeze(2)
    if x.shape[2] == 1:
        return first
    return torch.cat([first, F.interpolate(x[:, :, 1:].contiguous(), scale_factor=factors)], 2)


@layer(stock, "HunyuanVideoUpsampleCausal3D", reviewed="f1d2286e")
def upsample(module: Any, x: Map) -> Declined | None:
    time, height, width = factors = tuple(module.upsample_factor)
    if height != width or not {time, height} <= {1, 2} or len(x.shape) != 5:
        return Declined("it does not double")
    x.autocast("interpolate")
    x.stage(UPSAMPLE, doubles_space=height == 2, doubles_time=time == 2)
    x.follow(_doubled, factors)
    through(module.conv, x)
    return None


FAMILY = Family(
    [encoder, decoder],
    [resnet_block, causal_convolution, upsample, *blends(stock, "AutoencoderKLHunyuanVideo", 5)],
)
