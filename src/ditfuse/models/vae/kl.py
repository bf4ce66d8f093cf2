"""The encoder and decoder of AutoencoderKL, which FLUX.2's VAE and others share.

A group norm reads stock's layout, so the blocks between the resnets are left to stock's code.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import downsampling, resnet, upsampling
from diffusers.models.autoencoders import vae as stock
from torch import Tensor

from ditfuse.models.vae.layers import layer, pad, through, through_each
from ditfuse.models.vae.maps import UPSAMPLE, Map
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined

_VARIANT = Declined("it is a variant that the recipe does not know")


@layer(stock, "Encoder", reviewed="fbf6a7a0")
def encoder(module: Any, x: Map) -> None:
    through_each(x, module.conv_in, *module.down_blocks, module.mid_block)
    through_each(x, module.conv_norm_out, module.conv_act, module.conv_out)


@layer(stock, "Decoder", reviewed="1c0a6dd5")
def decoder(module: Any, x: Map, latent_embeds: Tensor | None = None) -> Declined | None:
    if latent_embeds is not None:
        return Declined("its norms are conditioned")
    through(module.conv_in, x)
    for block in (module.mid_block, *module.up_blocks):
        through(block, x, None)
    through_each(x, module.conv_norm_out, module.conv_act, module.conv_out)
    return None


def _add_to_each_position(x: Map, values: Tensor) -> None:
    if values.shape[:2] == x.shape[:2] and len(x.shape) == 4:
        values = values.expand(x.shape)
    x.add(Map(values))


@layer(resnet, "ResnetBlock2D", reviewed="6e8f3894")
def resnet_block(block: Any, x: Map, temb: Tensor | None) -> Declined | None:
    kind = block.time_embedding_norm
    plain = block.output_scale_factor == 1 and (
        kind == "default" or (kind != "scale_shift" and temb is None)
    )
    if not plain or block.upsample is not None or block.downsample is not None:
        return _VARIANT
    if (temb is None) != (block.time_emb_proj is None):
        return _VARIANT
    skip = x.branch()
    through_each(x, block.norm1, block.nonlinearity, block.conv1)
    if temb is not None:
        temb = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))
        _add_to_each_position(x, temb[:, :, None, None])
    through_each(x, block.norm2, block.nonlinearity, block.dropout, block.conv2)
    if block.conv_shortcut is not None:
        if block.training:
            skip.follow(Tensor.contiguous)
        through(block.conv_shortcut, skip)
    x.add(skip, commuted=True)
    x.follow(torch.div, 1.0)
    return None


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="nearest")


@layer(upsampling, "Upsample2D", reviewed="b1396329 c626faf8")
def upsample(module: Any, x: Map, output_size: Any = None) -> Declined | None:
    plain = module.interpolate and module.use_conv and not module.use_conv_transpose
    if not plain or module.norm is not None or output_size is not None or len(x.shape) != 4:
        return _VARIANT
    if x.shape[0] >= 64 or 2 * torch.Size(x.shape).numel() > 2**31:
        x.follow(Tensor.contiguous)
    x.settle()  # Planar memory is slow to read at every other position.
    x.stage(UPSAMPLE, doubles_space=True)
    x.follow(_doubled)
    through(module.conv if module.name == "conv" else module.Conv2d_0, x)
    return None


@layer(downsampling, "Downsample2D", reviewed="44487641")
def downsample(module: Any, x: Map) -> Declined | None:
    if module.norm is not None or not module.use_conv:
        return _VARIANT
    if module.padding == 0:
        pad(x, (0, 1, 0, 1))
    through(module.conv, x)
    return None


FAMILY = Family([encoder, decoder], [resnet_block, upsample, downsample])
