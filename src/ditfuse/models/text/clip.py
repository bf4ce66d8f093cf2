"""CLIP's layers, for text and pictures. On 77 tokens, most of the gain is in spared Python."""

import functools
from collections.abc import Collection
from operator import attrgetter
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
from ditfuse.ops.activation import GELU, ActivationCall
from ditfuse.patching.arguments import Floats, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.fingerprint import fingerprint
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.record import collect, is_direct

_KNOWN_KEYWORDS = {"is_causal", "output_hidden_states", "return_dict"}
_BY_TOKEN = rows.BY_TOKEN | {stock.CLIPEncoder, stock.CLIPEncoderLayer}
_BY_TOKEN |= {stock.CLIPAttention, stock.CLIPMLP}
_BY_TOKEN |= {activations.QuickGELUActivation, activations.GELUActivation}

_attention_of = attrgetter("self_attn")


@functools.cache
def _is_known_sdpa() -> bool:
    return fingerprint([sdpa_attention_forward]) in ("8d6fad23", "c94fb668")


def _suit_rows(holder: Any, tokens: Tensor) -> bool:
    return rows.suit(holder, _BY_TOKEN, tokens) and tokens.is_contiguous()


def _attend_plainly(layers: Collection[Any], options: dict[str, Any]) -> bool:
    """Whether all that transformers' function would do is to call PyTorch's."""
    kinds = {(id(attn.config), attn.training): attn for attn in map(_attention_of, layers)}
    for attn in kinds.values():
        if attn.training or by_interface(stock, attn) is not sdpa_attention_forward:
            return False
    is_plain = options.keys() <= _KNOWN_KEYWORDS and type(options.get("is_causal", True)) is bool
    return is_plain and _is_known_sdpa()


def _in_rows(layer: Any, x: Tensor, batch: int, mask: Any, is_causal: bool | None) -> Tensor:
    attn, mlp = layer.self_attn, layer.mlp
    q, k, v = linears(layer.layer_norm1(x), attn.q_proj, attn.k_proj, attn.v_proj)
    q, k, v = rows.by_head(batch, q.shape[1] // attn.head_dim, q, k, v)
    is_causal = attn.is_causal if is_causal is None else is_causal
    is_causal = is_causal and mask is None and q.shape[2] > 1
    y = F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, dropout_p=0.0, scale=attn.scale, is_causal=is_causal
    )
    del q, k, v
    collect(attn, (), (None, None))
    x = rows.added(rows.projected(lambda y: attn.out_proj(y.contiguous()), y), x)
    y = mlp.fc1(layer.layer_norm2(x))
    if type(mlp.activation_fn).restated is activations.QuickGELUActivation:
        y = y.mul(1.702).sigmoid_().mul_(y)  # These launches cost the host less than one of ours.
    else:
        y = mlp.activation_fn(y)
    return rows.added(mlp.fc2(y), x)


@Recipe(stock, "CLIPEncoder", reviewed="edaf7e64")
def encoder(module: Any, inputs_embeds: Tokens, attention_mask: Any = None, **kwargs: Any) -> Any:
    """One record vouches for all of its layers, whose calls then cost nothing."""
    if not (_suit_rows(module, inputs_embeds) and is_direct(module.layers)):
        return Declined("")
    if not _attend_plainly(layers := [*module.layers], kwargs):
        return Declined("")
    x, shape = inputs_embeds.flatten(0, 1), inputs_embeds.shape
    for layer in layers:
        before, x = x, _in_rows(layer, x, shape[0], attention_mask, kwargs.get("is_causal"))
        if layer._forward_hooks:
            collect(layer, (before.view(shape),), x.view(shape))
    return stock.BaseModelOutput(last_hidden_state=x.view(shape))


@Recipe(stock, "CLIPEncoderLayer", reviewed="34e3e9f3 aee9be19 f499e2c2")
def layer(layer: Any, hidden_states: Tokens, attention_mask: Any, **kwargs: Any) -> Tensor:
    if _suit_rows(layer, hidden_states) and _attend_plainly([layer], kwargs):
        x, batch = hidden_states.flatten(0, 1), len(hidden_states)
        x = _in_rows(layer, x, batch, attention_mask, kwargs.get("is_causal"))
        return x.view_as(hidden_states)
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
    options = {"scaling": attn.scale, "dropout": attn.dropout if attn.training else 0.0, **kwargs}
    y, weights = attended(stock, attn, q, k, v, attention_mask, options)
    return attn.out_proj(y), weights


@Recipe(stock, "CLIPMLP", reviewed="2bcbdb24")
def mlp(module: Any, hidden_states: Floats) -> Tensor:
    return module.fc2(module.activation_fn(module.fc1(hidden_states)))


@Recipe(activations, "QuickGELUActivation", reviewed="5ab07d87")
def quick_gelu(module: Any, input: Floats) -> Tensor | Declined:
    if not is_usual(input):
        return Declined("its input is not in the usual order")
    return GELU(ActivationCall(input, None, "quick_gelu"), (None,))[0]


FAMILY = Family([layer], [attention, mlp, quick_gelu], beside=[encoder])
