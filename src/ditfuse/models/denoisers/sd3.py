"""Stable Diffusion 3 and 3.5."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention as stock
from diffusers.models import attention_processor
from diffusers.models.transformers import transformer_sd3
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Stream,
    apart,
    joint,
    project,
    project_added,
    project_out,
    queries_and_keys,
    stream,
)
from ditfuse.models.parts.blocks import (
    feed_forward,
    gated,
    per_sample,
    scaled,
)
from ditfuse.models.parts.norms import absorb
from ditfuse.patching.arguments import PerSample, Tokens
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Recipe
from ditfuse.runtime.step import may_need_gradients


@Recipe(stock, "JointTransformerBlock", reviewed="8b184e95")
def block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor]:
    image, text = hidden_states, encoder_hidden_states
    options = joint_attention_kwargs or {}
    if block.context_pre_only:
        y, *parameters = block.norm1(image, emb=temb)
        t_y = block.norm1_context(text, temb)
    else:
        y, parameters, t_y, t_parameters = shared.both_ada_norms(block, image, text, temb, temb)

    y, t_y = block.attn(hidden_states=y, encoder_hidden_states=t_y, **options)
    if block.use_dual_attention:
        gate, *parameters, second_input, second_gate = parameters
        image = gated(image, y, *per_sample(gate))
        y = block.attn2(hidden_states=second_input, **options)
        parameters = [second_gate, *parameters]
    image = feed_forward(image, y, block.norm2, shared.chunked(block, block.ff), parameters)
    if block.context_pre_only:
        return None, image
    text_mlp = shared.chunked(block, block.ff_context)
    return feed_forward(text, t_y, block.norm2_context, text_mlp, t_parameters), image


@Recipe(transformer_sd3, "SD3SingleTransformerBlock", reviewed="4f9e3c38")
def single_block(block: Any, hidden_states: Tokens, temb: PerSample) -> Tensor:
    """The ControlNets of SD3.5 large have no text stream."""
    y, *parameters = block.norm1(hidden_states, emb=temb)
    y = block.attn(hidden_states=y, encoder_hidden_states=None)
    return feed_forward(hidden_states, y, block.norm2, block.ff, parameters)


@Recipe(stock, "SD35AdaLayerNormZeroX", reviewed="5796cb7f")
def dual_norm(module: Any, hidden_states: Tokens, emb: PerSample) -> tuple[Tensor, ...]:
    shift, scale, *parameters, shift2, scale2, gate2 = module.linear(module.silu(emb)).chunk(9, 1)
    x, norm = absorb(module.norm, hidden_states)
    if norm and may_need_gradients():  # Autograd adds both gradients before the norm's.
        x, norm = scaled(x, norm=norm), None
    first = scaled(x, *per_sample(scale, shift), norm=norm)
    return first, *parameters, scaled(x, *per_sample(scale2, shift2), norm=norm), gate2


@Recipe(attention_processor, "Attention", processors=["JointAttnProcessor2_0"], reviewed="0383def0")
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens | None = None,
    attention_mask: object = None,  # Stock ignores it too.
) -> Tensor | tuple[Tensor, Tensor]:
    def split(projections: list[Tensor], q_norm: Any, k_norm: Any) -> Stream:
        # Stock reshapes each projection to the image's number of samples, whatever it had.
        parts = [x if x.shape[0] == batch else x.view(batch, -1, x.shape[2]) for x in projections]
        return stream(parts, (attn.heads, -1), q_norm, k_norm, head_major=True)

    image, text, batch = hidden_states, encoder_hidden_states, hidden_states.shape[0]
    own = split(project(attn, image), attn.norm_q, attn.norm_k)
    if text is None:
        heads = queries_and_keys(own)
    else:
        added = split(project_added(attn, text), attn.norm_added_q, attn.norm_added_k)
        heads = joint(own, added)
        del added
    q, k, v = map(torch.transpose, heads, (1,) * 3, (2,) * 3)
    del own, heads
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.0, is_causal=False)
    y = y.transpose(1, 2).flatten(2)
    y = y if y.dtype is q.dtype else y.to(q.dtype)
    if text is None:
        return project_out(attn, y)
    y, text_y = apart(y, image.shape[1])
    text_y = text_y if attn.context_pre_only else attn.to_add_out(text_y)
    return project_out(attn, y), text_y


FAMILY = Family(
    blocks=[block, single_block],
    beside=[shared.ada_norm_continuous],
    parts=[attention, dual_norm, shared.ada_norm_zero, shared.gelu_layer, *shared.NORMS],
)
