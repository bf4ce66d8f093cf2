"""Sana. At batch 1 its steps wait for the host, so its recipes spare it launches."""

from typing import Any

import torch
from diffusers.models.transformers import sana_transformer as stock
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ditfuse.models.denoisers import basic
from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import project, project_out
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.mlp import gated_silu
from ditfuse.models.parts.norms import kernel_pays
from ditfuse.ops.row.fields import FP16_MAX
from ditfuse.patching.arguments import Maps, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.record import is_direct
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.memo import reused
from ditfuse.runtime.step import may_need_gradients


def _gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return gated(x, update, gate) if kernel_pays(x, dearer=2) else x + gate * update


@Recipe(stock, "SanaTransformerBlock", reviewed="0e80ce10")
def block(
    block: Any,
    hidden_states: Tokens,
    attention_mask: Tensor | None,
    encoder_hidden_states: Tensor | None,
    encoder_attention_mask: Tensor | None,
    timestep: Tensor,
    height: int,
    width: int,
) -> Tensor:
    x = hidden_states
    packed = block.scale_shift_table + timestep.reshape(x.shape[0], 6, -1)
    shift, scale, gate, ff_shift, ff_scale, ff_gate = packed.chunk(6, 1)
    x = _gated(x, block.attn1(modulated(block.norm1, x, scale, shift).to(x.dtype)), gate)
    y = block.attn2(
        x, encoder_hidden_states=encoder_hidden_states, attention_mask=encoder_attention_mask
    )
    # Stock adds the stream to this branch, so their sum has the branch's layout.
    x, y = residual_modulated(y, x, None, block.norm2, ff_scale, ff_shift)
    y = block.ff(y.unflatten(1, (height, width)).permute(0, 3, 1, 2))
    return _gated(x, y.flatten(2, 3).permute(0, 2, 1), ff_gate)


def _zero_and_ones(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    zero, one = torch.arange(2, dtype=torch.float32, device=device).split(1)
    return zero, one.expand(shape)


@Recipe(stock, "Attention", processors=["SanaLinearAttnProcessor2_0"], reviewed="7184bdec")
def linear_attention(attn: Any, hidden_states: Tokens) -> Tensor:
    """Its products are stock's. The steps around them each cast their result as they write it."""
    x = hidden_states
    if may_need_gradients() or is_dynamo_compiling() or not is_direct(attn) or x.shape[1] == 1:
        return attn.processor(attn, x)  # Stock's forward would first inspect its signature.
    q, k, v = project(attn, x)
    q = q if attn.norm_q is None else attn.norm_q(q)
    k = k if attn.norm_k is None else attn.norm_k(k)
    q, k, v = [torch.unflatten(own.mT, 1, (attn.heads, -1)) for own in (q, k, v)]
    zero, ones = reused(_zero_and_ones, (), (*v.shape[:2], 1, v.shape[3]), v.device)
    y = torch.cat([v, ones], 2) @ k.mT.maximum(zero).float() @ q.maximum(zero).float()
    del q, k, v
    sums, total = y.split_with_sizes((y.shape[2] - 1, 1), 2)
    y = torch.div(sums, total + 1e-15, out=x.new_empty(sums.shape))
    y = project_out(attn, y.flatten(1, 2).mT)
    return y.clip(-FP16_MAX, FP16_MAX) if x.dtype == torch.float16 else y


@Recipe(stock, "Attention", processors=["SanaAttnProcessor2_0"], reviewed="34a85825")
def cross_attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    operands = attn, hidden_states, encoder_hidden_states, attention_mask
    y = basic.attention.fused(*operands)
    return attn.processor(*operands) if isinstance(y, Declined) else y


@Recipe(stock, "GLUMBConv", reviewed="0ce0ec67")
def gated_convolutions(module: Any, hidden_states: Maps) -> Tensor | Declined:
    if module.residual_connection or module.norm_type == "rms_norm":
        return Declined("it is a variant that Sana's denoiser does not use")
    if not may_skip(module.nonlinearity, nn.SiLU):
        return Declined("its activation has a hook, or was replaced")
    y = module.conv_depth(module.nonlinearity(module.conv_inverted(hidden_states)))
    if y.is_contiguous(memory_format=torch.channels_last) and min(y.shape[1:]) > 2:
        up, gate = y.permute(0, 2, 3, 1).chunk(2, -1)
        return module.conv_point(gated_silu(gate, up).permute(0, 3, 1, 2))
    up, gate = y.chunk(2, 1)
    return module.conv_point(up * module.nonlinearity(gate))


FAMILY = Family(
    blocks=[block], parts=[linear_attention, cross_attention, gated_convolutions, *shared.NORMS]
)
