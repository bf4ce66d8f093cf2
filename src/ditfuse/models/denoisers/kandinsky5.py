"""Kandinsky 5, whose glue is in fp32, and whose rotations come as 2 × 2 matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_kandinsky as stock
from torch import Tensor, nn

from ditfuse.models.parts.attention import (
    Stream,
    matrix_rope,
    normalised,
    queries_and_keys,
    rotated,
)
from ditfuse.models.parts.blocks import gated, modulated, residual_modulated
from ditfuse.models.parts.norms import upcasting
from ditfuse.models.parts.projections import linears
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.step import may_need_gradients

Branch = tuple[nn.Module, Callable[[Tensor], Tensor]]


def _through(x: Tensor, packed: Tensor, branches: Sequence[Branch]) -> Tensor:
    """Each branch has a norm before it, and a shift, a scale and a gate in `packed`."""
    shift, scale, gate, *later = packed.float()[:, None].chunk(3 * len(branches), -1)
    (norm, work), *others = branches
    y = work(modulated(norm, x, scale, shift, upcast=True))
    for norm, work in others:
        (shift, scale), earlier = later[:2], gate
        gate, later = later[2], later[3:]
        x, y = residual_modulated(x, y, earlier, norm, scale, shift, upcast=True)
        y = work(y)
    return gated(x, y, gate, dtype=x.dtype)


@Recipe(stock, "Kandinsky5TransformerEncoderBlock", reviewed="3c20138b")
def text_block(block: Any, x: Tokens, time_embed: PerSample, rope: Tensor) -> Tensor:
    branches = [
        (block.self_attention_norm, lambda y: block.self_attention(y, rotary_emb=rope)),
        (block.feed_forward_norm, block.feed_forward),
    ]
    return _through(x, block.text_modulation(time_embed), branches)


@Recipe(stock, "Kandinsky5TransformerDecoderBlock", reviewed="2cc3cdc6")
def visual_block(
    block: Any,
    visual_embed: Tokens,
    text_embed: Tensor,
    time_embed: PerSample,
    rope: Tensor,
    sparse_params: Any,
) -> Tensor:
    own, text = {"rotary_emb": rope, "sparse_params": sparse_params}, text_embed
    branches = [
        (block.self_attention_norm, lambda y: block.self_attention(y, **own)),
        (
            block.cross_attention_norm,
            lambda y: block.cross_attention(y, encoder_hidden_states=text),
        ),
        (block.feed_forward_norm, block.feed_forward),
    ]
    return _through(visual_embed, block.visual_modulation(time_embed), branches)


@Recipe(stock, "Kandinsky5Attention", processors=["Kandinsky5AttnProcessor"], reviewed="6ec926a7")
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    sparse_params: Any = None,
    rotary_emb: Tensor | None = None,
) -> Tensor | Declined:
    if may_need_gradients():  # The gradient of stock's rotation adds in another order.
        return Declined(NEEDED)
    x, matrices, processor = hidden_states, rotary_emb, attn.processor
    if matrices is not None and (matrices.ndim != 6 or matrices.dtype != torch.float32):
        return Declined("its rotations are not of a dtype and rank that the recipe knows")
    context = x if encoder_hidden_states is None else encoder_hidden_states
    projections = linears(x, attn.to_query, attn.to_key, attn.to_value, context=context)
    q, k, v = (y.unflatten(-1, (attn.num_heads, -1)) for y in projections)
    del projections
    q_norm = upcasting(attn.query_norm, q, "output")
    q = q if q_norm else attn.query_norm(q.float()).type_as(q)
    k_norm = upcasting(attn.key_norm, k, "output")
    k = k if k_norm else attn.key_norm(k.float()).type_as(k)
    # Stock's sum turns a -0 into +0, which no attention can tell.
    rope = None if matrices is None else matrix_rope(matrices)
    if rope is None or q.dtype == k.dtype == torch.bfloat16:
        q, k, v = queries_and_keys(Stream(q, k, v, q_norm, k_norm, rope))
    else:  # Stock rounds a rotation to bf16, whatever the dtype is.
        q, k = (
            rotated(normalised(y, norm).float(), None, rope).bfloat16().to(y.dtype)
            for y, norm in ((q, q_norm), (k, k_norm))
        )
    mask = None
    if sparse_params is not None:
        mask = stock.nablaT_v2(q, k, sparse_params["sta_mask"], thr=sparse_params["P"])
    backend, ranks = processor._attention_backend, processor._parallel_config
    y = stock.dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend, parallel_config=ranks)
    return attn.out_layer(y.flatten(-2, -1))


FAMILY = Family(blocks=[text_block, visual_block], parts=[attention])
