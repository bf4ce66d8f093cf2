"""CogVideoX's VAE. Each module also gives the frames that its convolutions remember."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_cogvideox as stock
from torch import Tensor

from ditfuse.models.vae import layers, layouts
from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.layers import Beside, layer, through, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined

Caches = dict[str, Any] | None

_IN_ONE_PIECE = 2**30
"""Stock splits a convolution of more elements."""


@layer(
    stock,
    "CogVideoXSafeConv3d",
    restates=["CogVideoXSafeConv3d._conv_forward", "torch.nn:Conv3d.forward"],
    reviewed="2a77735f",
)
def convolution(conv: Any, x: Map) -> Declined | None:
    if math.prod(x.shape) > _IN_ONE_PIECE:
        return Declined("stock splits so large a map")
    return layers.convolution(conv, x)


def _after(x: Tensor, history: Tensor | None, frames: int) -> Tensor:
    return torch.cat([*([x[:, :, :1]] * frames if history is None else [history]), x], 2)


def _last(x: Tensor, frames: int) -> Tensor:
    return x[:, :, -frames:]


@layer(
    stock,
    "CogVideoXCausalConv3d",
    restates=["CogVideoXCausalConv3d.fake_context_parallel_forward"],
    reviewed="52307548",
)
def causal_convolution(module: Any, x: Map, conv_cache: Tensor | None = None) -> Declined | Beside:
    reach = module.time_kernel_size - 1
    if len(x.shape) != 5 or not layers.can_pad([reach], "replicate"):
        return Declined("its input has no frames, or its kernel very many")
    if module.pad_mode == "replicate":
        layers.pad(x, module.time_causal_padding, "replicate")
        remembered = None
    elif not reach:
        remembered = x.copied()
    else:
        history = None if conv_cache is None else Map(conv_cache)
        due = (*x.shape[:2], reach, *x.shape[3:]), x.dtype, x.device, True
        if history and (history.shape, history.dtype, history.device, history.suits_kernels) != due:
            return Declined("it remembers frames of another shape or dtype")
        x.pad((0, 0, 0, 0, reach, 0), "constant" if history else "replicate", conv_cache)
        x.follow(_after, history and history.layout, reach)
        remembered = Map(_last(x.settle(), reach), layouts.viewed(_last, x.layout, reach)).copied()
    through(module.conv, x)
    return Beside(remembered)


def _resized(latents: Tensor, frames: int, *picture: int) -> Tensor:
    """Among an odd number of frames, the first stands alone."""
    if frames == 1 or frames % 2 == 0:
        return F.interpolate(latents, size=(frames, *picture))
    parts = (latents[:, :, :1], 1), (latents[:, :, 1:], frames - 1)
    return torch.cat([F.interpolate(part, size=(count, *picture)) for part, count in parts], 2)


@layer(stock, "CogVideoXSpatialNorm3D", reviewed="168ad615")
def conditioned_norm(module: Any, x: Map, zq: Tensor, conv_cache: Caches = None) -> Beside:
    latents, earlier, remembered = _resized(zq, *x.shape[2:]), conv_cache or {}, {}
    scale, shift = Map(latents), Map(latents)
    for name, y in (("conv_y", scale), ("conv_b", shift)):
        remembered[name] = through(getattr(module, name), y, conv_cache=earlier.get(name))
    through(module.norm_layer, x)
    x.multiply(scale)
    x.add(shift)
    return Beside(remembered)


@layer(stock, "CogVideoXResnetBlock3D", reviewed="7f6ce1b4")
def resnet_block(
    block: Any,
    x: Map,
    temb: Tensor | None = None,
    zq: Tensor | None = None,
    conv_cache: Caches = None,
) -> Declined | Beside:
    if temb is not None:
        return Declined("it takes a timestep")
    earlier, remembered, skip = conv_cache or {}, {}, x.branch()

    def remembering(name: str, y: Map, *more: Tensor) -> None:
        remembered[name] = through(getattr(block, name), y, *more, conv_cache=earlier.get(name))

    for norm, dropout, conv in (("norm1", None, "conv1"), ("norm2", block.dropout, "conv2")):
        if zq is None:
            through(getattr(block, norm), x)
        else:
            remembering(norm, x, zq)
        through_each(x, block.nonlinearity, dropout)
        remembering(conv, x)
    if block.in_channels != block.out_channels:
        if block.use_conv_shortcut:
            remembering("conv_shortcut", skip)
        else:
            through(block.conv_shortcut, skip)
    x.add(skip)
    return Beside(remembered)


FAMILY = Family(
    [resnet_block, conditioned_norm, causal_convolution],
    [convolution, *blends(stock, "AutoencoderKLCogVideoX", 5)],
)
