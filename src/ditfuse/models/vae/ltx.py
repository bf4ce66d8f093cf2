"""LTX-Video's VAE. Stock's code does most shuffles between channels and positions."""

from typing import Any

from diffusers.models.autoencoders import autoencoder_kl_ltx as stock
from torch import Tensor

from ditfuse.models.vae import ltx2
from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.blocks import through_rms_norm
from ditfuse.models.vae.layers import layer, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined


@layer(stock, "LTXVideoCausalConv3d", reviewed="fa66c357")
def causal_convolution(module: Any, x: Map) -> Declined | None:
    return ltx2.convolution_after_repeats(module, x, module.is_causal)


@layer(stock, "LTXVideoResnetBlock3d", reviewed="666a3043")
def resnet_block(
    block: Any, x: Map, temb: Tensor | None = None, generator: Any = None
) -> Declined | None:
    if block.per_channel_scale1 is not None or block.per_channel_scale2 is not None:
        return Declined("it adds noise")
    first = second = None
    if (table := block.scale_shift_table) is not None:
        if temb is None:
            return Declined("it was not given the timestep that it needs")
        packed = (temb.unflatten(1, (4, -1)) + table[None, ..., None, None, None]).unbind(1)
        first, second = packed[:2], packed[2:]
    skip = x.branch()
    through_rms_norm(block.norm1, x, first)
    through_each(x, block.nonlinearity, block.conv1)
    through_rms_norm(block.norm2, x, second)
    through_each(x, block.nonlinearity, block.dropout, block.conv2)
    ltx2.add_shortcut(block, x, skip)
    return None


@layer(stock, "LTXVideoUpsampler3d", reviewed="a610cd11")
def upsampler(module: Any, x: Map) -> Declined | None:
    return ltx2.shuffled_with_shortcut(module, x)


FAMILY = Family(
    [resnet_block, causal_convolution, upsampler], blends(stock, "AutoencoderKLLTXVideo", 5)
)
