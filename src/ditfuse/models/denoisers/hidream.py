"""HiDream-I1."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_hidream_image as stock
from torch import Tensor, nn

from ditfuse.models.parts.attention import Stream, apart, joint, matrix_rope, queries_and_keys
from ditfuse.models.parts.blocks import gated, residual_modulated, scaled
from ditfuse.models.parts.mlp import swiglu_mlp
from ditfuse.models.parts.norms import fusable
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.patching import autocast
from ditfuse.patching.arguments import Floats, PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.step import may_need_gradients


def _rounded_norm(module: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Norm | None]:
    """`absorb` for `module(x).to(dtype)`, which undoes autocast's widening of a norm."""
    is_plain = x.dtype == dtype and module.__class__ in (nn.LayerNorm, nn.RMSNorm)
    if is_plain and (norm := fusable(module, x)):
        return (scaled(x, norm=norm, dtype=dtype), None) if norm.rounding == "fp32" else (x, norm)
    return module(x).to(dtype), None


def _modulated(
    module: nn.Module, x: Tensor, parameters: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    (shift, scale), (x, norm) = parameters, _rounded_norm(module, x, dtype)
    return scaled(x, scale, shift, norm=norm)


def _before_mlp(
    x: Tensor, y: Tensor, module: nn.Module, parameters: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    gate, shift, scale = parameters
    is_alike = x.dtype == y.dtype == gate.dtype == dtype and may_skip(module, nn.LayerNorm)
    if is_alike and not autocast.widens("layer_norm", x.device):
        return residual_modulated(x, y, gate, module, scale, shift)
    x = gated(x, y, gate)
    return x, _modulated(module, x, (shift, scale), dtype)


@Recipe(stock, "HiDreamImageTransformerBlock", reviewed="796e9f21")
def double_block(
    block: Any,
    hidden_states: Tokens,
    *,
    hidden_states_masks: Tensor | None,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    image_rotary_emb: Tensor,
) -> tuple[Tensor, Tensor]:
    x, text, dtype = hidden_states, encoder_hidden_states, hidden_states.dtype
    parameters = block.adaLN_modulation(temb)[:, None].chunk(12, -1)
    y = _modulated(block.norm1_i, x, parameters[:2], dtype)
    t_y = _modulated(block.norm1_t, text, parameters[6:8], dtype)
    y, t_y = block.attn1(y, hidden_states_masks, t_y, image_rotary_emb=image_rotary_emb)
    x, y = _before_mlp(x, y, block.norm3_i, parameters[2:5], dtype)
    text, t_y = _before_mlp(text, t_y, block.norm3_t, parameters[8:11], dtype)
    x = gated(x, block.ff_i(y), parameters[5])
    return x, gated(text, block.ff_t(t_y), parameters[11])


@Recipe(stock, "HiDreamImageSingleTransformerBlock", reviewed="45b9f74b")
def single_block(
    block: Any,
    hidden_states: Tokens,
    *,
    hidden_states_masks: Tensor | None,
    encoder_hidden_states: object,
    temb: PerSample,
    image_rotary_emb: Tensor,
) -> Tensor:
    x, dtype = hidden_states, hidden_states.dtype
    parameters = block.adaLN_modulation(temb)[:, None].chunk(6, -1)
    y = _modulated(block.norm1_i, x, parameters[:2], dtype)
    y = block.attn1(y, hidden_states_masks, image_rotary_emb=image_rotary_emb)
    x, y = _before_mlp(x, y, block.norm3_i, parameters[2:5], dtype)
    return gated(x, block.ff_i(y.to(dtype)), parameters[5])


def _heads(attn: Any, suffix: str, x: Tensor, dtype: torch.dtype, mask: Tensor | None) -> Stream:
    """The modules of the text have a suffix."""
    q = getattr(attn, f"to_q{suffix}")(x)
    q, q_norm = _rounded_norm(getattr(attn, f"q_rms_norm{suffix}"), q, dtype)
    k = getattr(attn, f"to_k{suffix}")(x)
    k, k_norm = _rounded_norm(getattr(attn, f"k_rms_norm{suffix}"), k, dtype)
    v = getattr(attn, f"to_v{suffix}")(x)
    if mask is not None:
        k = k if k_norm is None else scaled(k, norm=k_norm)
        k, k_norm = k * mask.view(x.shape[0], -1, 1), None
    q, k, v = map(torch.unflatten, (q, k, v), (2,) * 3, ((attn.heads, -1),) * 3)
    return Stream(q, k, v, q_norm, k_norm)


@Recipe(
    stock,
    "HiDreamAttention",
    processors=["HiDreamAttnProcessor"],
    restates=["apply_rope"],
    reviewed="df9b7d33",
)
def attention(
    attn: Any,
    norm_hidden_states: Tokens,
    hidden_states_masks: Tensor | None = None,
    norm_encoder_hidden_states: Tokens | None = None,
    *,
    image_rotary_emb: Tensor,
) -> Tensor | tuple[Tensor, Tensor] | Declined:
    if may_need_gradients():  # The gradient of stock's rotation adds in another order.
        return Declined(NEEDED)
    x, text, matrices = norm_hidden_states, norm_encoder_hidden_states, image_rotary_emb
    tokens = x.shape[1] + (0 if text is None else text.shape[1])
    due = (x.shape[0], tokens, 1, attn.inner_dim // attn.heads // 2, 2, 2)
    if (matrices.shape, matrices.dtype, attn.single) != (due, torch.float32, text is None):
        return Declined("its rotations are not of a dtype and shape that the recipe knows")
    own, rope = _heads(attn, "", x, x.dtype, hidden_states_masks), matrix_rope(matrices)
    if text is None:
        heads = queries_and_keys(own._replace(rope=rope))
    else:
        first, second = map(Rope, apart(rope.cos, x.shape[1]), apart(rope.sin, x.shape[1]))
        added = _heads(attn, "_t", text, x.dtype, None)
        heads = joint(own._replace(rope=first), added._replace(rope=second))
        del added
    del own
    q, k, v = [part.transpose(1, 2) for part in heads]
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.0, is_causal=False)
    y = y.transpose(1, 2).flatten(2).to(q.dtype)
    if text is None:
        return attn.to_out(y)
    y, text_y = apart(y, x.shape[1])
    return attn.to_out(y), attn.to_out_t(text_y)


@Recipe(stock, "HiDreamImageFeedForwardSwiGLU", reviewed="2e364ac9")
def mlp(module: Any, x: Floats) -> Tensor:
    if x.ndim == 2:  # An expert gets another number of tokens each time, and each needs a plan.
        return module.w2(F.silu(module.w1(x)) * module.w3(x))
    return swiglu_mlp(x, module.w1, module.w3, module.w2)


@Recipe(
    stock, "MOEFeedForwardSwiGLU", restates=["MOEFeedForwardSwiGLU.moe_infer"], reviewed="0c1c5438"
)
def experts(module: Any, x: Tokens) -> Tensor | Declined:
    """It waits for the GPU once where stock does thrice, and makes no index for each channel."""
    if may_need_gradients() or (module.training and not module._force_inference_output):
        return Declined("")
    chosen, weights, _ = module.gate(x)
    rows, chosen = x.view(-1, x.shape[-1]), chosen.view(-1)
    order = chosen.argsort()
    tokens, weights = order // module.num_activated_experts, weights.view(-1, 1)[order]
    y = torch.zeros_like(rows)
    counts = chosen.cpu().bincount().tolist()
    for place, (own, weight) in enumerate(zip(tokens.split(counts), weights.split(counts))):
        if len(own):
            part = module.experts[place](rows[own]).mul_(weight)
            y = y.to(part.dtype).scatter_reduce_(0, own[:, None].expand_as(part), part, "sum")
    return y.view(x.shape) + module.shared_experts(x)


FAMILY = Family(blocks=[double_block, single_block], parts=[attention, mlp, experts])
