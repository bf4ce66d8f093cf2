"""LTX-2's video VAE. Stock's code does the encoder's shuffles between channels and positions."""

import math
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_ltx2 as stock
from torch import Tensor

from ditfuse.models.vae import layouts, shuffles
from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.blocks import position_norm
from ditfuse.models.vae.layers import can_pad, layer, through, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined
from ditfuse.patching.skipping import runs_unknown_code

_TIMED = Declined("")  # Its resnets say why.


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


def shuffled_with_shortcut(module: Any, x: Map, **options: bool) -> Declined | None:
    """An upsampler. Without its shortcut, stock gives a slice, whose layout no map can have."""
    block = tuple(module.stride)
    tiles, skipped = math.prod(block) // module.upscale_factor, block[0] - 1
    is_usual = module.residual and len(x.shape) == 5 and x.shape[1] % math.prod(block) == 0
    if not (is_usual and tiles > 1) or any(map(runs_unknown_code, module.conv.modules())):
        return Declined("")
    skip = x.branch()
    through(module.conv, x, **options)
    if x.shape != (skip.shape[0], skip.shape[1] * tiles, *skip.shape[2:]):
        shortcut = shuffles.as_stock(skip.tensor(), block, skipped, tiles=tiles)
        x.reset(shuffles.as_stock(x.tensor(), block, skipped) + shortcut)
        return None
    terms = (
        layouts.viewed(shuffles.as_stock, x.layout, block, skipped),
        layouts.viewed(shuffles.as_stock, skip.layout, block, skipped, 1, tiles),
    )
    blocks = (
        shuffles.blocks_of(x.settle(), block, tiles=tiles),
        shuffles.blocks_of(skip.settle(), block),
    )
    x.reset(shuffles.spread(block, skipped, *blocks), layouts.after(torch.add, x.device, *terms))
    return None


@layer(stock, "LTX2VideoUpsampler3d", reviewed="3cab270b")
def upsampler(module: Any, x: Map, causal: bool = True) -> Declined | None:
    return shuffled_with_shortcut(module, x, causal=causal)


def _stack(
    block: Any, x: Map, temb: Tensor | None = None, generator: Any = None, causal: bool = True
) -> Declined | None:
    """A mid block, or an up block with its first resnet and its upsamplers."""
    if block.time_embedder is not None:
        return _TIMED
    if (first := getattr(block, "conv_in", None)) is not None:
        through(first, x, temb, generator, causal=causal)
    for own in getattr(block, "upsamplers", None) or ():
        through(own, x, causal=causal)
    for resnet in block.resnets:
        through(resnet, x, temb, generator, causal=causal)
    return None


mid_block = layer(stock, "LTX2VideoMidBlock3d", reviewed="6c7cc6bf")(_stack)
up_block = layer(stock, "LTX2VideoUpBlock3d", reviewed="17c52316")(_stack)


@layer(stock, "LTX2VideoDecoder3d", reviewed="013f2b18")
def decoder(
    module: Any, x: Map, temb: Tensor | None = None, causal: bool | None = None
) -> Declined | None:
    if module.time_embedder is not None or module.timestep_scale_multiplier is not None:
        return _TIMED
    causal = causal or module.is_causal
    through(module.conv_in, x, causal=causal)
    for block in (module.mid_block, *module.up_blocks):
        through(block, x, temb, causal=causal)
    through_each(x, module.norm_out, module.conv_act)
    through(module.conv_out, x, causal=causal)
    y, patch = x.tensor(), (module.patch_size_t, module.patch_size, module.patch_size)
    y = y.reshape(len(y), -1, *patch, *y.shape[2:]).permute(0, 1, 5, 2, 6, 4, 7, 3)
    x.reset(y.flatten(6, 7).flatten(4, 5).flatten(2, 3))
    return None


FAMILY = Family(
    [decoder, resnet_block, causal_convolution, norm],
    [mid_block, up_block, upsampler, *blends(stock, "AutoencoderKLLTX2Video", 5)],
)
