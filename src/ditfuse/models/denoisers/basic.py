"""diffusers' `BasicTransformerBlock` and the resnets around it: SDXL, PixArt, DiT and others."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention as stock
from diffusers.models import attention_processor, embeddings
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ditfuse.models.parts import rows, shared
from ditfuse.models.parts.attention import mask_by_head, project_out
from ditfuse.models.parts.blocks import gated, modulated, per_sample, residual_modulated
from ditfuse.models.parts.norms import kernel_pays
from ditfuse.models.parts.projections import linears
from ditfuse.models.vae import kl
from ditfuse.patching.arguments import Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.memo import reused

_NORM_TYPES = ("layer_norm", "ada_norm_zero", "ada_norm_single")
_AS_STOCK = Declined("")
_BY_TOKEN = rows.BY_TOKEN | {
    stock.BasicTransformerBlock,
    stock.Attention,
    stock.FeedForward,
    stock.GEGLU,
    stock.GELU,
}


def _like(x: Tensor, branch: Tensor) -> Tensor:
    """Stock adds the stream to the branch, so their sum has the branch's layout."""
    if branch.is_contiguous() and branch.shape == x.shape:
        return x.contiguous()
    return torch.empty_like(branch + x, dtype=x.dtype).copy_(x)


def _attended(attn: Any, x: Tensor, text: Any, mask: Any, options: dict[str, Any]) -> Tensor:
    """In a direct block x is known to be tokens, and the recipe's signature need not be asked."""
    fits = not options and (text is None or (type(text) is Tensor and text.ndim == 3))
    is_direct = fits and not is_dynamo_compiling() and type(attn).__call__ is attention.directly
    if is_direct and (y := _undivided(attn, x, text, mask)) is not _AS_STOCK:
        return y
    return attn(x, encoder_hidden_states=text, attention_mask=mask, **options)


def _fits_rows(block: Any, x: Tensor, text: Any) -> bool:
    for attn in (block.attn1, block.attn2):
        if type(attn).__call__ is not attention.directly or not _is_plain(attn):
            return False
    is_dense = type(text) is Tensor and text.ndim == 3 and text.is_contiguous()
    return (
        is_dense and text.shape[0] == x.shape[0] and text.numel() > 0 and block._chunk_size is None
    )


def _attended_rows(attn: Any, x: Tensor, context: Tensor, batch: int) -> Tensor:
    projections = linears(x, attn.to_q, attn.to_k, attn.to_v, context=context)
    q, k, v = rows.by_head(batch, attn.heads, *projections)
    y = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False)
    return rows.projected(functools.partial(project_out, attn), y)


def _in_rows(block: Any, tokens: Tensor, text: Any) -> Tensor:
    x, batch = tokens.contiguous().flatten(0, 1), tokens.shape[0]
    y = block.norm1(x)
    x = rows.added(_attended_rows(block.attn1, y, y, batch), x)
    x = rows.added(_attended_rows(block.attn2, block.norm2(x), text.flatten(0, 1), batch), x)
    return rows.added(block.ff(block.norm3(x)), x).view_as(tokens)


@Recipe(stock, "BasicTransformerBlock", reviewed="caef3dcf")
def block(
    block: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Any = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    class_labels: Any = None,
    added_cond_kwargs: Any = None,
) -> Tensor | Declined:
    x, text, kind, options = (
        hidden_states,
        encoder_hidden_states,
        block.norm_type,
        cross_attention_kwargs or {},
    )
    if (
        kind not in _NORM_TYPES
        or block.pos_embed is not None
        or options.keys() & {"gligen", "scale"}
    ):
        return Declined("it is a variant that SDXL, PixArt and DiT do not use")
    context, cross = text if block.only_cross_attention else None, block.attn2
    is_usual = kind == "layer_norm" and attention_mask is encoder_attention_mask is context is None
    if is_usual and not options and rows.suit(block, _BY_TOKEN, x) and _fits_rows(block, x, text):
        return _in_rows(block, x, text)
    if kind == "layer_norm" and not kernel_pays(x):
        y = block.norm1(x)
        x = _attended(block.attn1, y, context, attention_mask, options) + x
        if cross is not None:
            y = block.norm2(x)
            x = _attended(cross, y, text, encoder_attention_mask, options) + x
        return shared.chunked(block, block.ff)(block.norm3(x)) + x

    gate = ff_shift = ff_scale = ff_gate = None
    if kind == "layer_norm":
        y = modulated(block.norm1, x)
    elif kind == "ada_norm_zero":
        y, *parameters = block.norm1(x, timestep, class_labels, hidden_dtype=x.dtype)
        gate, ff_shift, ff_scale, ff_gate = per_sample(*parameters)
    else:
        packed = block.scale_shift_table[None] + timestep.reshape(x.shape[0], 6, -1)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = packed.chunk(6, 1)
        y = modulated(block.norm1, x, scale, shift)

    y = _attended(block.attn1, y, context, attention_mask, options)
    if cross is not None:
        if kind == "ada_norm_single":
            x = y = gated(_like(x, y), y, gate)
        else:
            x, y = residual_modulated(_like(x, y), y, gate, block.norm2)
        y, gate = (
            _attended(cross, y, text, encoder_attention_mask, options),
            None,
        )
    norm = block.norm2 if kind == "ada_norm_single" else block.norm3
    x, y = residual_modulated(_like(x, y), y, gate, norm, ff_scale, ff_shift)
    y = shared.chunked(block, block.ff)(y)
    if ff_gate is None:
        return y + x
    return gated(_like(x, y), y, ff_gate) if kernel_pays(x) else ff_gate * y + x


@Recipe(attention_processor, "Attention", processors=["AttnProcessor2_0"], reviewed="20410102")
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor | Declined:
    y = _undivided(attn, hidden_states, encoder_hidden_states, attention_mask)
    # The division would make a dense copy of any gradient. That of a block's branch is one.
    return y / 1.0 if isinstance(y, Tensor) and y.requires_grad else y


def _is_plain(attn: Any) -> bool:
    norms = attn.spatial_norm or attn.group_norm or attn.norm_cross or attn.norm_q or attn.norm_k
    is_rescaled = attn.residual_connection or attn.rescale_output_factor != 1
    return not (norms or is_rescaled)


def _undivided(attn: Any, x: Tensor, text: Tensor | None, mask: Tensor | None) -> Any:
    """Stock's attention without its last pass, which divides by 1."""
    if not _is_plain(attn):
        return _AS_STOCK
    context, heads = x if text is None else text, attn.heads
    batch = context.shape[0]
    if mask is not None:
        mask = mask_by_head(attn, mask, context)
    q, k, v = linears(x, attn.to_q, attn.to_k, attn.to_v, context=context)
    size = k.shape[-1] // heads
    q = q.view(batch, -1, heads, size).transpose(1, 2)
    k = k.view(batch, -1, heads, size).transpose(1, 2)
    v = v.view(batch, -1, heads, size).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.0, is_causal=False)
    y = project_out(attn, y.transpose(1, 2).reshape(batch, -1, heads * size))
    return y if y.is_contiguous() else y / 1.0


def _frequencies(half: int, shift: float, device: torch.device) -> Tensor:
    exponent = -math.log(10000) * torch.arange(half, dtype=torch.float32, device=device)
    return torch.exp(exponent / (half - shift))


@Recipe(embeddings, "Timesteps", restates=["get_timestep_embedding"], reviewed="b765bfa1")
def sinusoids(module: Any, timesteps: Tensor) -> Tensor | Declined:
    """Each block of a DiT has its own, with the same frequencies."""
    half, odd = divmod(module.num_channels, 2)
    if odd or module.scale != 1 or timesteps.ndim != 1:
        return _AS_STOCK
    frequencies = reused(_frequencies, (), half, module.downscale_freq_shift, timesteps.device)
    angles = torch.outer(timesteps.float(), frequencies)
    return torch.cat([angles.sin(), angles.cos()][:: -1 if module.flip_sin_to_cos else 1], -1)


FAMILY = Family(
    blocks=[block],
    beside=[kl.resnet_block, kl.upsample, kl.downsample],
    parts=[
        attention,
        sinusoids,
        shared.ada_norm_zero,
        shared.gelu_layer,
        shared.geglu_layer,
        shared.swiglu_layer,
    ],
)
