"""CLIP's layers, for text and pictures. On 77 tokens, most of the gain is in spared Python."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import activations
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.clip import modeling_clip as stock

from ditfuse.models.parts import rows
from ditfuse.models.parts.blocks import residual_modulated
from ditfuse.models.parts.mlp import is_usual
from ditfuse.models.parts.norms import kernel_pays
from ditfuse.models.parts.projections import linears
from ditfuse.models.text.attention import attended, by_interface
from ditfuse.ops.activation import GELU
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.fingerprint import fingerprint
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.record import collect, real

_KNOWN_KEYWORDS = {"is_causal", "output_hidden_states", "return_dict"}
_BY_TOKEN = rows.BY_TOKEN | {stock.CLIPEncoderLayer, stock.CLIPAttention, stock.CLIPMLP}
_BY_TOKEN |= {activations.QuickGELUActivation, activations.GELUActivation}


def _options(attn: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {"scaling": attn.scale, "dropout": attn.dropout if attn.training else 0.0, **given}


@functools.cache
def _is_known_sdpa() -> bool:
    return fingerprint([sdpa_attention_forward]) in ("8d6fad23", "c94fb668")


def _is_plain_sdpa(attend: Any, attn: Any, options: dict[str, Any]) -> bool:
    """Whether all that transformers' function would do is to call PyTorch's."""
    is_plain = options.keys() <= _KNOWN_KEYWORDS and type(options.get("is_causal", True)) is bool
    return is_plain and not attn.training and attend is sdpa_attention_forward and _is_known_sdpa()


def _attended_rows(attn: Any, x: Tensor, batch: int, mask: Any, options: dict[str, Any]) -> Tensor:
    projections = linears(x, attn.q_proj, attn.k_proj, attn.v_proj)
    heads = rows.by_head(batch, projections[0].shape[1] // attn.head_dim, *projections)
    attend = by_interface(stock, attn)
    if _is_plain_sdpa(attend, attn, options):
        q, k, v = heads
        is_causal = options.get("is_causal", attn.is_causal) and mask is None and q.shape[2] > 1
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=attn.scale)
        collect(attn, (), (None, None))
        return rows.projected(lambda y: attn.out_proj(y.contiguous()), y)
    y, weights = attend(real(attn), *heads, mask, **_options(attn, options))
    collect(attn, (), (None, weights))
    return attn.out_proj(y.reshape(x.shape[0], -1).contiguous())


def _in_rows(layer: Any, tokens: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    x, batch = tokens.flatten(0, 1), tokens.shape[0]
    x = rows.added(_attended_rows(layer.self_attn, layer.layer_norm1(x), batch, mask, options), x)
    y = layer.mlp.fc1(layer.layer_norm2(x))
    if type(activation := layer.mlp.activation_fn).restated is activations.QuickGELUActivation:
        y = y.mul(1.702).sigmoid_().mul_(y)  # These launches cost the host less than one of ours.
    else:
        y = activation(y)
    return rows.added(layer.mlp.fc2(y), x).view_as(tokens)


@Recipe(stock, "CLIPEncoderLayer", reviewed="34e3e9f3 aee9be19 f499e2c2")
def layer(layer: Any, hidden_states: Tokens, attention_mask: Any, **kwargs: Any) -> Tensor:
    if rows.suit(layer, _BY_TOKEN, hidden_states) and hidden_states.is_contiguous():
        return _in_rows(layer, hidden_states, attention_mask, kwargs)
    x, y = hidden_states, layer.layer_norm1(hidden_states)
    y, _ = layer.self_attn(hidden_states=y, attention_mask=attention_mask, **kwargs)
    if kernel_pays(x):
        x, y = residual_modulated(x, y, None, layer.layer_norm2)
    else:
        y = layer.layer_norm2(x := x + y)
    return x + layer.mlp(y)


@Recipe(stock, "CLIPAttention", reviewed="77539691")
def attention(
    attn: Any, hidden_states: Tokens, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """It fuses nothing, but without it the layer's modules could not be direct ones."""
    q, k, v = linears(hidden_states, attn.q_proj, attn.k_proj, attn.v_proj)
    heads = (-1, attn.head_dim)
    q, k, v = [torch.unflatten(x, -1, heads).transpose(1, 2) for x in (q, k, v)]
    y, weights = attended(stock, attn, q, k, v, attention_mask, _options(attn, kwargs))
    return attn.out_proj(y), weights


@Recipe(stock, "CLIPMLP", reviewed="2bcbdb24")
def mlp(module: Any, hidden_states: Floats) -> Tensor:
    return module.fc2(module.activation_fn(module.fc1(hidden_states)))


@Recipe(activations, "QuickGELUActivation", reviewed="5ab07d87")
def quick_gelu(module: Any, input: Floats) -> Tensor | Declined:
    if not is_usual(input):
        return Declined("its input is not in the usual order")
    return GELU((input, None, "quick_gelu", False), (None,))[0]


FAMILY = Family([layer], [attention, mlp, quick_gelu])
