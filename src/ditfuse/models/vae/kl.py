"""The encoder and decoder of AutoencoderKL, which FLUX.2's VAE and others share.

A group norm reads stock's layout, so the blocks between the resnets are left to stock's code.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import downsampling, resnet, upsampling
from diffusers.models.autoencoders import autoencoder_kl, autoencoder_kl_flux2
from diffusers.models.autoencoders import vae as stock
from torch import Tensor, nn

from ditfuse.models.parts.norms import kernel_pays
from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.layers import (
    UNKNOWN_PARAMETERS,
    layer,
    pad,
    through,
    through_each,
)
from ditfuse.models.vae.maps import UPSAMPLE, Map
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.ops.checks import at_least_float32
from ditfuse.patching import autocast
from ditfuse.patching.borrowing import borrowed
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, note, note_called
from ditfuse.patching.record import is_direct
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.call import KERNEL_DTYPES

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


def _is_variant(block: Any, temb: Tensor | None) -> bool:
    kind = block.time_embedding_norm
    plain = kind == "default" or (kind != "scale_shift" and temb is None)
    resizes = block.upsample is not None or block.downsample is not None
    timed = (temb is None) == (block.time_emb_proj is None)
    return resizes or not (plain and timed and block.output_scale_factor == 1)


def _time_embedding(block: Any, temb: Tensor) -> Tensor:
    temb = temb if block.skip_time_act else block.nonlinearity(temb)
    y = block.time_emb_proj(temb)
    return y.view(*y.shape, 1, 1) if y.ndim == 2 else y[:, :, None, None]


def _activated(norm: Any, activation: Any, x: Tensor) -> Tensor:
    """`activation(norm(x))`."""
    if "forward" in norm.__dict__:
        norm, activation = borrowed(norm, x.device), borrowed(activation, x.device)
    for module, cls in ((norm, nn.GroupNorm), (activation, nn.SiLU)):
        if not may_skip(module, cls):
            note_called(module)
            return activation(norm(x))
    weight, bias = norm._parameters.get("weight"), norm._parameters.get("bias")
    is_map = x.ndim == 4 and x.shape[1] == norm.num_channels and x.shape[2] * x.shape[3] > 1
    if autocast.widens("group_norm", x.device) and weight is not None and bias is not None:
        x, weight, bias = map(at_least_float32, (x, weight, bias))
    alike = weight is not None and bias is not None and weight.dtype == bias.dtype == x.dtype
    if not (is_map and alike and x.dtype in KERNEL_DTYPES):
        note(f"GroupNorm: {UNKNOWN_PARAMETERS.reason}")
        return activation(norm(x))
    if kernel_pays(x):
        return group_norm(x, norm.num_groups, weight, bias, norm.eps, activation="silu")
    return F.silu(torch.group_norm(x, norm.num_groups, weight, bias, norm.eps), inplace=True)


def _small_resnet_block(block: Any, x: Tensor, temb: Tensor | None) -> Tensor | Declined:
    if _is_variant(block, temb):
        return _VARIANT
    activation = block.nonlinearity
    y = block.conv1(_activated(block.norm1, activation, x))
    if temb is not None:
        time = _time_embedding(block, temb)
        is_ours = is_direct(block) and may_skip(block.conv1, nn.Conv2d)
        fits = is_ours and time.dtype is y.dtype and time.shape[:2] == y.shape[:2]
        y = y.add_(time) if fits and time.ndim == 4 and y.is_contiguous() else y + time
    y = _activated(block.norm2, activation, y)
    y = block.conv2(block.dropout(y))
    if (shortcut := block.conv_shortcut) is not None:
        x = shortcut(x.contiguous() if block.training else x)
    y = x + y
    return y if y.is_contiguous() else y / 1.0


def _as_stock(module: Any, x: Tensor, output_size: Any = None) -> Declined:
    return Declined("")


@layer(resnet, "ResnetBlock2D", reviewed="6e8f3894", if_small=_small_resnet_block)
def resnet_block(block: Any, x: Map, temb: Tensor | None) -> Declined | None:
    if _is_variant(block, temb):
        return _VARIANT
    skip = x.branch()
    through_each(x, block.norm1, block.nonlinearity, block.conv1)
    if temb is not None:
        _add_to_each_position(x, _time_embedding(block, temb))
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


def _repeats_twice(size: int, wanted: int) -> bool:
    """To one less than twice its size, "nearest" does that too, until fp32 blurs its positions."""
    return wanted == 2 * size or (wanted == 2 * size - 1 and 1 < size <= 1024)


@layer(upsampling, "Upsample2D", reviewed="b1396329 c626faf8", if_small=_as_stock)
def upsample(module: Any, x: Map, output_size: Any = None) -> Declined | None:
    plain = module.interpolate and module.use_conv and not module.use_conv_transpose
    if not plain or module.norm is not None or len(x.shape) != 4:
        return _VARIANT
    *outer, height, width = x.shape
    rows, columns = (2 * height, 2 * width) if output_size is None else output_size
    if not (_repeats_twice(height, rows) and _repeats_twice(width, columns)):
        return Declined("it does not double")
    if x.shape[0] >= 64 or max(rows / height, columns / width) * math.prod(x.shape) > 2**31:
        x.follow(Tensor.contiguous)
    x.settle()  # Planar memory is slow to read at every other position.
    x.autocast("interpolate")
    x.stage(UPSAMPLE, doubles_space=True)
    x.follow(_doubled)
    x.pad((0, columns - 2 * width, 0, rows - 2 * height), "constant")
    x.layout = x.layout.resized((*outer, rows, columns))
    through(module.conv if module.name == "conv" else module.Conv2d_0, x)
    return None


@layer(downsampling, "Downsample2D", reviewed="44487641", if_small=_as_stock)
def downsample(module: Any, x: Map) -> Declined | None:
    if module.norm is not None or not module.use_conv:
        return _VARIANT
    if module.padding == 0:
        pad(x, (0, 1, 0, 1))
    through(module.conv, x)
    return None


_BLENDS = (
    *blends(autoencoder_kl, "AutoencoderKL", 4),
    *blends(autoencoder_kl_flux2, "AutoencoderKLFlux2", 4),
)
FAMILY = Family([encoder, decoder], [resnet_block, upsample, downsample, *_BLENDS])
