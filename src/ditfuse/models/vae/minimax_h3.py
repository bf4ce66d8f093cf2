"""The VAE of MiniMax-H3: a convolutional encoder, and a transformer as the decoder."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import Stream, Tables, attend, project, queries_and_keys
from ditfuse.models.parts.blocks import gated, scaled
from ditfuse.models.parts.norms import upcasting
from ditfuse.models.vae import layers
from ditfuse.models.vae.layers import UNKNOWN_PARAMETERS, layer, pad, through, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.models.vae.minimax_h3_tiles import blend, decode_picture, decode_video
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.call import RESIDUAL_MODULATE, row_fields
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe


def convolution(conv: Any, x: Map) -> Declined | None:
    plain = conv.padding_mode == "zeros" and not any(conv.padding)
    if not (plain and len(x.shape) == 5 and layers.fits(conv, x)):
        return UNKNOWN_PARAMETERS
    if conv.spatial_padding > 0:
        pad(x, (*[conv.spatial_padding] * 4, 0, 0), conv.spatial_padding_mode)
    if conv.temporal_padding > 0:
        pad(x, (0, 0, 0, 0, conv.temporal_padding, 0))
    layers.convolve(conv, x)
    return None


def _through_frames(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2).contiguous()


def group_norm(module: Any, x: Map) -> Declined | None:
    if len(x.shape) != 5 or not layers.suits_group_norm(module, x, per_frame=True):
        return UNKNOWN_PARAMETERS
    x.autocast("group_norm")
    layers.group_norm(module, x, (0, 2, 1, 3, 4), per_frame=True)
    x.follow(_through_frames)
    return None


def resnet_block(block: Any, x: Map) -> None:
    skip = x.branch()
    for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
        through(norm, x)
        layers.silu(x)
        through(conv, x)
    through_each(skip, block.conv_shortcut)
    x.add(skip, commuted=True)


def downsample(module: Any, x: Map) -> None:
    if module.spatial_stride == 2:
        pad(x, (0, 1, 0, 1, 0, 0), module.spatial_padding_mode)
    through(module.conv, x)


def down_block(block: Any, x: Map) -> None:
    through_each(x, *block.resnets, *(block.downsamplers or ()))


def encoder(module: Any, x: Map) -> None:
    through_each(x, module.conv_in, *module.down_blocks, module.norm_out)
    layers.silu(x)
    through(module.conv_out, x)


def _head_norm(module: Any, x: Tensor) -> tuple[Tensor, Norm | None]:
    norm = upcasting(module, x, "output")
    return (x, norm) if norm else (module(x.float()).to(x.dtype), None)


def attention(
    stock: ModuleType, attn: Any, hidden_states: Tokens, rotary_emb: Tables = None
) -> Tensor | Declined:
    rope = None
    if rotary_emb is not None:
        cos, sin = rotary_emb
        if cos.dim() != 4 or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
            return Declined("its rotary tables are not of a shape that the recipe knows")
        rope = Rope(cos, sin, "half", cos.shape[-1], "cast")
    q, k, v = [torch.unflatten(x, 2, (attn.heads, -1)) for x in project(attn, hidden_states)]
    (q, q_norm), (k, k_norm) = _head_norm(attn.norm_q, q), _head_norm(attn.norm_k, k)
    q, k, v = queries_and_keys(Stream(q, k, v, q_norm, k_norm, rope), in_fp32=False)
    return attn.to_out._modules["0"](attend(stock, attn, q, k, v))


def _compute_dtype(stock: ModuleType, linear: Any) -> torch.dtype:
    """Stock's search through the module costs the host as much as a launch."""
    if linear.__class__ is nn.Linear and "_diffusers_hook" not in vars(linear):
        dtype = linear.weight.dtype
        if dtype.is_floating_point:
            return dtype
    return stock.get_parameter_dtype(linear)


def transformer_block(
    stock: ModuleType, block: Any, hidden_states: Tokens, rotary_emb: Tables = None
) -> Tensor:
    x, attn = hidden_states, block.attn
    dtype = _compute_dtype(stock, attn.to_q)
    if norm := upcasting(block.norm1, x, "fp32"):
        y = scaled(x, norm=norm, dtype=dtype)
    else:
        y = block.norm1(x.float()).to(dtype)
    y = attn(y, rotary_emb)
    if norm := upcasting(block.norm2, x, "fp32"):
        call = row_fields(x, update=y, gate=block.scale1, norm=norm, as_eager=True, out_dtype=dtype)
        x, y = RESIDUAL_MODULATE(call, (None, None))
    else:
        x = gated(x, y, block.scale1)
        y = block.norm2(x.float()).to(dtype)
    return gated(x, block.ff(y), block.scale2)


def family(stock: ModuleType, video: bool) -> Family:
    """The recipes for the video VAE, or for the image VAE, whose blocks are copies."""
    prefix, model = ("MiniMaxH3Video", "") if video else ("MiniMaxH3Image", "Image")
    model = f"AutoencoderKLMiniMaxH3{model}"
    joining = ["_split_tiles", "_blend", "_stitch_tiles", *["_decode_clip"] * video]
    restates = [f"{model}.{name}" for name in joining]
    decode = Recipe(
        stock, model, method="_decode", restates=restates, reviewed="02a5b8cc a1faf86b 368dc5c7"
    )
    attention_recipe = Recipe(
        stock, f"{prefix}Attention", processors=[f"{prefix}AttnProcessor"], reviewed="733980d6"
    )
    blocks = [
        layer(stock, f"{prefix}Encoder3d", reviewed="df72c53c")(encoder),
        Recipe(stock, f"{prefix}TransformerBlock", reviewed="66aa7eaf")(
            functools.partial(transformer_block, stock)
        ),
    ]
    parts = [
        layer(stock, f"{prefix}DownBlock3d", reviewed="3415c764")(down_block),
        layer(stock, f"{prefix}Downsample3d", reviewed="38fe1589")(downsample),
        layer(stock, f"{prefix}ResnetBlock3d", reviewed="7c19167e")(resnet_block),
        layer(stock, f"{prefix}CausalConv3d", reviewed="8551e3ec")(convolution),
        layer(
            stock,
            f"{prefix}GroupNorm",
            restates=["torch.nn:GroupNorm.forward"],
            reviewed="8c5381fb",
        )(group_norm),
        attention_recipe(functools.partial(attention, stock)),
        Recipe(stock, model, method="_blend", inherited=True, reviewed="16f8e1e8")(blend),
        shared.swiglu_layer,
    ]
    return Family([decode(decode_video if video else decode_picture), *blocks], parts)
