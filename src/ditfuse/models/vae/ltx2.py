"""LTX-2's video VAE. Stock's code does the shuffles between channels and positions."""

from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_ltx2 as stock
from torch import Tensor

from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.blocks import position_norm
from ditfuse.models.vae.layers import can_pad, layer, through, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined


def _divided(x: Tensor) -> Tensor:
    return x / (x**2).mean(1, keepdim=True)


@layer(stock, "PerChannelRMSNorm", reviewed="6d888d24")
def norm(module: Any, x: Map, channel_dim: int | None = None) -> Declined | None:
    if module.channel_dim != 1:
        return Declined("it normalises another axis")
    if declined := position_norm(x, "pow", norm="rms", eps=float(module.eps)):
        return declined
    x.follow(_divided)
    return None


def _with_repeated_ends(x: Tensor, before: int, after: int | None) -> Tensor:
    """Even an empty piece has a say in the layout, so a causal `after` is None and not 0."""
    pieces = [x[:, :, :1].repeat(1, 1, before, 1, 1), x]
    if after is not None:
        pieces.append(x[:, :, -1:].repeat(1, 1, after, 1, 1))
    return torch.cat(pieces, 2)


def convolution_after_repeats(module: Any, x: Map, causal: bool = True) -> Declined | None:
    reach = module.kernel_size[0] - 1
    before, after = (reach, None) if causal else (reach // 2, reach // 2)
    if len(x.shape) != 5 or not can_pad([reach], "replicate"):
        return Declined("its input has no frames, or its kernel very many")
    x.pad((0, 0, 0, 0, before, after or 0), "replicate")
    x.follow(_with_repeated_ends, before, after)
    through(module.conv, x)
    return None


causal_convolution = layer(stock, "LTX2VideoCausalConv3d", reviewed="9b125153")(
    convolution_after_repeats
)


def add_shortcut(block: Any, x: Map, skip: Map) -> None:
    if block.norm3 is not None:
        skip.reset(block.norm3(skip.tensor().movedim(1, -1)).movedim(-1, 1))
    through_each(skip, block.conv_shortcut)
    x.add(skip)


@layer(stock, "LTX2VideoResnetBlock3d", reviewed="324d52b0")
def resnet_block(
    block: Any, x: Map, temb: Tensor | None = None, generator: Any = None, causal: bool = True
) -> Declined | None:
    extras = (block.scale_shift_table, block.per_channel_scale1, block.per_channel_scale2)
    if any(extra is not None for extra in extras):
        return Declined("it takes a timestep or adds noise")
    skip = x.branch()
    through_each(x, block.norm1, block.nonlinearity)
    through(block.conv1, x, causal=causal)
    through_each(x, block.norm2, block.nonlinearity, block.dropout)
    through(block.conv2, x, causal=causal)
    add_shortcut(block, x, skip)
    return None


FAMILY = Family(
    [resnet_block, causal_convolution, norm], blends(stock, "AutoencoderKLLTX2Video", 5)
)
