"""The VAE of Wan 2.1 and 2.2, of which Qwen-Image and Qwen-Image 2.1 have copies.

Its stream stays channels-last from the first convolution to the last, except around attention.
"""

import functools
import inspect
import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ditfuse.models.vae import causal, layouts, shuffles
from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.blocks import position_norm
from ditfuse.models.vae.causal import SILENCE, Cache, LastChunk, cached
from ditfuse.models.vae.layers import UNKNOWN_PARAMETERS, Restatement, layer, through, through_each
from ditfuse.models.vae.layouts import Layout
from ditfuse.models.vae.maps import UPSAMPLE, Map
from ditfuse.ops.channel import axes
from ditfuse.patching.arguments import Maps
from ditfuse.patching.family import Family
from ditfuse.patching.forwards import stock_of
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import Reviewed, may_skip, runs_unknown_code

Counter = Any
"""A list whose one item is the place of the next convolution in the cache."""


def _unit_length(x: Tensor) -> Tensor:
    gamma = x.new_empty(x.shape[1], *[1] * (x.dim() - 2))
    return F.normalize(x, dim=1) * 2.0 * gamma + 0.0


def norm(module: Any, x: Map) -> Declined | None:
    gamma, bias = module.gamma, module.bias
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    unbiased = not isinstance(bias, Tensor) and bias == 0
    if not (module.channel_first and unbiased and gamma.shape == shape and x.takes(gamma)):
        return UNKNOWN_PARAMETERS
    dtype = torch.promote_types(x.dtype, gamma.dtype)
    weight, factor = gamma.flatten().to(dtype), float(module.scale)
    if declined := position_norm(
        x, norm="unit", weight=weight, factor=factor, eps=1e-12, dtype=dtype
    ):
        return declined
    x.follow(_unit_length)
    return None


def residual_block(block: Any, x: Map, feat_cache: Cache = None, feat_idx: Counter = None) -> None:
    skip = x.branch()
    through(block.conv_shortcut, skip)
    through_each(x, block.norm1, block.nonlinearity)
    cached(block.conv1, x, feat_cache, feat_idx)
    through_each(x, block.norm2, block.nonlinearity, block.dropout)
    cached(block.conv2, x, feat_cache, feat_idx)
    x.add(skip)


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="nearest-exact")


def upsample(module: Any, x: Map) -> Declined | None:
    if (module.mode, module.scale_factor, len(x.shape)) != ("nearest-exact", (2.0, 2.0), 4):
        return Declined("it does not double")
    x.stage(UPSAMPLE, doubles_space=True)
    x.follow(_doubled)
    return None


def _frames_as_samples(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape(-1, x.shape[1], *x.shape[3:])


def _samples_as_frames(x: Tensor, batch: int) -> Tensor:
    return x.view(batch, -1, *x.shape[1:]).transpose(1, 2)


def _interleave(x: Map) -> None:
    """The two halves of the channels become alternate frames. Stock's result is contiguous."""
    y = x.settle().unflatten(1, (2, -1)).permute(0, 3, 1, 4, 5, 2).flatten(1, 2).movedim(-1, 1)
    x.reset(y, Layout(y.shape, axes.dense_strides(y.shape, axes.planar(5))))


def resample(module: Any, x: Map, feat_cache: Cache = None, feat_idx: Counter = None) -> None:
    batch = x.shape[0]
    if module.mode == "upsample3d" and feat_cache is not None:
        if feat_cache[feat_idx[0]] is None:
            feat_cache[feat_idx[0]] = SILENCE
            feat_idx[0] += 1
        else:
            cached(module.time_conv, x, feat_cache, feat_idx)
            _interleave(x)
    x.view(_frames_as_samples)
    through(module.resample, x)
    x.view(_samples_as_frames, batch)
    if module.mode == "downsample3d" and feat_cache is not None:
        earlier = feat_cache[feat_idx[0]]
        if earlier is None:
            feat_cache[feat_idx[0]] = x.copied()
        else:
            y = x.tensor()
            feat_cache[feat_idx[0]] = y[:, :, -1:].clone()
            x.reset(torch.cat([earlier[:, :, -1:], y], 2))
            through(module.time_conv, x)
        feat_idx[0] += 1


def _clone_for(block: Any, x: Map) -> Map:
    """Only a hook could write to x, or tell a copy from it."""
    return Map(x.copied()) if any(map(runs_unknown_code, block.modules())) else x.branch()


class Architecture:
    """The blocks that call other blocks. The copies differ in how they pass the cache on."""

    def __init__(self, stock: ModuleType, prefix: str, by_keyword: bool, unpatchify: str) -> None:
        name = "DupUp3D" if hasattr(stock, "DupUp3D") else f"{prefix}DupUp3D"
        self._shortcut = Reviewed(stock, name, reviewed="f78d2a4e").stock_class
        self._stock, self._by_keyword, self._unpatchify = stock, by_keyword, unpatchify

    def _call(self, module: Any, x: Map, cache: Cache, counter: Counter, **more: Any) -> None:
        if self._by_keyword:
            through(module, x, feat_cache=cache, feat_idx=counter, **more)
        else:
            through(module, x, cache, counter)

    def _each(self, modules: Any, x: Map, cache: Cache, counter: Counter) -> None:
        for module in modules:
            if cache is None:
                through(module, x)
            else:
                self._call(module, x, cache, counter)

    def mid_block(
        self, block: Any, x: Map, feat_cache: Cache = None, feat_idx: Counter = None
    ) -> None:
        first, *others = block.resnets
        self._call(first, x, feat_cache, feat_idx)
        for attention, resnet in zip(block.attentions, others):
            through_each(x, attention)
            self._call(resnet, x, feat_cache, feat_idx)

    def up_block(
        self,
        block: Any,
        x: Map,
        feat_cache: Cache = None,
        feat_idx: Counter = None,
        first_chunk: bool | None = None,
    ) -> None:
        upsamplers = [] if block.upsamplers is None else [block.upsamplers[0]]
        self._each([*block.resnets, *upsamplers], x, feat_cache, feat_idx)

    def residual_up_block(
        self,
        block: Any,
        x: Map,
        feat_cache: Cache = None,
        feat_idx: Counter = None,
        first_chunk: bool = False,
    ) -> None:
        skip = None if block.avg_shortcut is None else _clone_for(block, x)
        upsamplers = [] if block.upsampler is None else [block.upsampler]
        self._each([*block.resnets, *upsamplers], x, feat_cache, feat_idx)
        if skip is not None:
            x.add(self._duplicated(block.avg_shortcut, skip, x, first_chunk))

    def _duplicated(self, module: Any, skip: Map, like: Map, first_chunk: bool) -> Map:
        """The shortcut's result, which is only fit to be added to a map `like` it."""
        if skip.suits_kernels and len(skip.shape) == 5 and may_skip(module, self._shortcut):
            block, repeats = (module.factor_t, module.factor_s, module.factor_s), module.repeats
            skipped = module.factor_t - 1 if first_chunk else 0
            fits = skip.shape[1] * repeats == module.out_channels * math.prod(block)
            if fits and shuffles.can_repeat(block, repeats):
                y = shuffles.spread(
                    block, skipped, shuffles.blocks_of(skip.settle(), block, repeats)
                )
                planar = Layout(skip.shape, axes.dense_strides(skip.shape, axes.planar(5)))
                duplicated = Map(
                    y, layouts.viewed(shuffles.as_stock, planar, block, skipped, repeats)
                )
                if duplicated.is_like(like):
                    return duplicated
        return Map(module(skip.copied(), first_chunk=first_chunk))

    def residual_down_block(
        self, block: Any, x: Map, feat_cache: Cache = None, feat_idx: Counter = None
    ) -> None:
        skip = x.copied()
        for module in (*block.resnets, block.downsampler):
            if module is not None:
                self._call(module, x, feat_cache, feat_idx)
        x.add(Map(block.avg_shortcut(skip)))

    def encoder(
        self, module: Any, x: Map, feat_cache: Cache = None, feat_idx: Counter = None
    ) -> None:
        cached(module.conv_in, x, feat_cache, feat_idx)
        self._each(module.down_blocks, x, feat_cache, feat_idx)
        self._call(module.mid_block, x, feat_cache, feat_idx)
        through_each(x, module.norm_out, module.nonlinearity)
        cached(module.conv_out, x, feat_cache, feat_idx)

    def decoder(
        self,
        module: Any,
        x: Map,
        feat_cache: Cache = None,
        feat_idx: Counter = None,
        first_chunk: bool = False,
    ) -> None:
        cached(module.conv_in, x, feat_cache, feat_idx)
        self._call(module.mid_block, x, feat_cache, feat_idx)
        for block in module.up_blocks:
            self._call(block, x, feat_cache, feat_idx, first_chunk=first_chunk)
        through_each(x, module.norm_out, module.nonlinearity)
        cached(module.conv_out, x, feat_cache, feat_idx)

    def decode(self, vae: Any, z: Maps, return_dict: bool = True) -> Any:
        if z.dim() != 5:
            return Declined("")
        ratio = vae.spatial_compression_ratio
        most = (vae.tile_sample_min_height // ratio, vae.tile_sample_min_width // ratio)
        with causal.own_cache(vae, vae.decoder) as unseen:
            if vae.use_tiling and (z.shape[3] > most[0] or z.shape[4] > most[1]):
                return vae.tiled_decode(z, return_dict=return_dict)
            video = self._frame_by_frame(vae, z, unseen)
        if self._unpatchify and vae.config.patch_size is not None:
            video = getattr(self._stock, self._unpatchify)(video, patch_size=vae.config.patch_size)
        video = video.clamp(-1.0, 1.0)
        return self._stock.DecoderOutput(sample=video) if return_dict else (video,)

    def _frame_by_frame(self, vae: Any, z: Tensor, unseen: bool) -> Tensor:
        """Stock's loop, except that the last frame fills no cache, if that is `unseen`."""
        vae.clear_cache()
        frames, chunks = vae.post_quant_conv(z).split(1, 2), []
        for place, frame in enumerate(frames):
            vae._conv_idx = [0]
            if unseen and place == len(frames) - 1:
                vae._feat_map = LastChunk(vae._feat_map)
            first = {"first_chunk": True} if place == 0 and self._by_keyword else {}
            cache = {"feat_cache": vae._feat_map, "feat_idx": vae._conv_idx}
            chunks.append(vae.decoder(frame, **cache, **first))
        return torch.cat(chunks, 2) if len(chunks) > 1 else chunks[0]


def encode(vae: Any, x: Maps) -> Tensor:
    with causal.own_cache(vae, vae.encoder):
        return stock_of(type(vae)._encode)(vae, x)


def _given_a_counter(restated: Restatement) -> Restatement:
    """Without one, stock counts in a default argument, which a recipe cannot reach."""

    @functools.wraps(restated)
    def checked(
        module: Any,
        x: Map,
        feat_cache: Cache = None,
        feat_idx: Counter = None,
        *args: Any,
        **kw: Any,
    ) -> Any:
        if feat_cache is not None and feat_idx is None:
            return Declined("it was given a cache without a counter")
        return restated(module, x, feat_cache, feat_idx, *args, **kw)

    return checked


def family(stock: ModuleType, prefix: str, *, unpatchify: str = "") -> Family:
    """The recipes for the copy whose class names start with `prefix`."""
    by_keyword = (
        "first_chunk" in inspect.signature(getattr(stock, f"{prefix}Decoder3d").forward).parameters
    )
    own, conv = Architecture(stock, prefix, by_keyword, unpatchify), f"{prefix}CausalConv3d"
    causal.CAUSAL_CLASSES.add(getattr(stock, conv))

    def with_cache(name: str, restated: Restatement, reviewed: str) -> list[Recipe]:
        if not hasattr(stock, prefix + name):
            return []
        return [layer(stock, prefix + name, reviewed=reviewed)(_given_a_counter(restated))]

    base = f"torch.nn:{getattr(stock, conv).__base__.__name__}.forward"
    model = f"AutoencoderKL{prefix}"

    def loop(name: str, reviewed: str) -> Recipe:
        restates = [f"{model}.tiled_{name}", f"{model}.clear_cache"]
        return Recipe(stock, model, method=f"_{name}", restates=restates, reviewed=reviewed)

    blocks = [
        loop("decode", "91319c0c 1ca8b26e cf6c287c")(own.decode),
        loop("encode", "2220b09b af58f0fd a88ed9b9")(encode),
        *with_cache("Encoder3d", own.encoder, "45d58bc7 53a77b07 fe9ae85d"),
        *with_cache("Decoder3d", own.decoder, "2616e39c 04d1a6a4 b6016704"),
    ]
    parts = [
        *with_cache("MidBlock", own.mid_block, "b92ec554 6a99871c ca006f61"),
        *with_cache("UpBlock", own.up_block, "4f55e6b1 b1d2b0d2 0046fdc4"),
        *with_cache("ResidualUpBlock", own.residual_up_block, "ffd90ce2 fa7de67f"),
        *with_cache("ResidualDownBlock", own.residual_down_block, "6c3b055b 898bd7be"),
        *with_cache("ResidualBlock", residual_block, "5991b416 ef4395d4 f345c4f4"),
        *with_cache("Resample", resample, "bf8db7ee bc7d1874 2d5dc2cc"),
        layer(stock, conv, restates=[f"{conv}._conv_forward", base], reviewed="22f64148 2ccc7a1e")(
            causal.convolution
        ),
        layer(stock, f"{prefix}RMS_norm", reviewed="36f9aa05")(norm),
        layer(
            stock, f"{prefix}Upsample", restates=["torch.nn:Upsample.forward"], reviewed="477ac799"
        )(upsample),
        *blends(stock, model, 5),
    ]
    return Family(blocks, parts)
