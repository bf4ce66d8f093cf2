"""HunyuanVideo, and its image-to-video form, whose first frame takes other parameters."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_hunyuan_video as stock
from torch import Tensor

from ditfuse.models.parts import shared
from ditfuse.models.parts.attention import (
    Heads,
    Stream,
    Tables,
    attend,
    joint,
    normalised,
    project,
    project_added,
    project_out,
    real_rope,
    rotated,
    stream,
)
from ditfuse.models.parts.blocks import (
    choice_index,
    feed_forward,
    gated,
    joined,
    modulated,
    per_sample,
)
from ditfuse.models.parts.mlp import attention_beside_mlp
from ditfuse.ops.head.call import QK_NORM_ROPE, head_fields
from ditfuse.ops.rope import Rope
from ditfuse.patching.arguments import Floats, PerSample, Tokens
from ditfuse.patching.copies import name_of
from ditfuse.patching.family import Family
from ditfuse.patching.forwards import MARK
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.gradients import NEEDED
from ditfuse.runtime.step import may_need_gradients

_UNPAIRED = Declined("a hook on its norm may give the first frame's parameters another dtype")
_IN_TWO_PARTS = Declined(f"{NEEDED}, and the first frame's are summed apart")


def _replaces_tokens(block: Any) -> bool:
    return "TokenReplace" in name_of(block)


def _first_frame_index(x: Tensor, tokens: int, usual: Tensor, replaced: Tensor) -> Tensor:
    """For each token of `x`, its row of `cat([usual, replaced])`."""
    in_first_frame = torch.arange(x.shape[1], device=x.device) < tokens
    return choice_index(in_first_frame, usual.shape[0], usual.shape[0] + replaced.shape[0])


def _double_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    attention_mask: Tensor | None = None,
    freqs_cis: Tables = None,
    token_replace_emb: PerSample | None = None,
    num_tokens: int = 0,
) -> tuple[Tensor, Tensor] | Declined:
    video, text, index = hidden_states, encoder_hidden_states, None
    if not _replaces_tokens(block):
        y, *parameters = block.norm1(video, emb=temb)
    elif may_need_gradients():
        return _IN_TWO_PARTS
    elif not may_skip(block.norm1, stock.HunyuanVideoTokenReplaceAdaLayerNormZero):
        return _UNPAIRED
    else:
        y, *both = block.norm1(video, temb, token_replace_emb, num_tokens)
        video = (
            video.contiguous()
        )  # Stock concatenates the stream's two parts, which has that effect.
        parameters = [torch.cat(pair) for pair in zip(both[:4], both[4:])]
        index = _first_frame_index(video, num_tokens, both[0], both[4])
    t_y, *t_parameters = block.norm1_context(text, emb=temb)

    y, t_y = block.attn(
        hidden_states=y,
        encoder_hidden_states=t_y,
        attention_mask=attention_mask,
        image_rotary_emb=freqs_cis,
    )
    video = feed_forward(video, y, block.norm2, block.ff, parameters, index=index)
    return video, feed_forward(text, t_y, block.norm2_context, block.ff_context, t_parameters)


def _single_block(
    block: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    temb: PerSample,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
    token_replace_emb: PerSample | None = None,
    num_tokens: int = 0,
) -> tuple[Tensor, Tensor] | Declined:
    def attention(y: Tensor) -> Tensor:
        options = {"attention_mask": attention_mask, "image_rotary_emb": image_rotary_emb}
        return joined(
            *block.attn(hidden_states=y[:, :video], encoder_hidden_states=y[:, video:], **options)
        )

    video, x, index = hidden_states.shape[1], joined(hidden_states, encoder_hidden_states), None
    if not _replaces_tokens(block):
        y, gate = block.norm(x, emb=temb)
        (gate,) = per_sample(gate)
    elif may_need_gradients():
        return _IN_TWO_PARTS
    elif not may_skip(block.norm, stock.HunyuanVideoTokenReplaceAdaLayerNormZeroSingle):
        return _UNPAIRED
    else:
        y, *gates = block.norm(x, temb, token_replace_emb, num_tokens)
        gate, index = torch.cat(gates), _first_frame_index(x, num_tokens, *gates)
    x = gated(x, block.proj_out(attention_beside_mlp(block, y, attention)), gate, index=index)
    return x[:, :video], x[:, video:]


def _replacing_norm(
    module: Any,
    hidden_states: Tokens,
    emb: PerSample,
    token_replace_emb: PerSample,
    first_frame_num_tokens: int,
) -> tuple[Tensor, ...] | Declined:
    if may_need_gradients():
        return _IN_TWO_PARTS
    x, count = hidden_states, 3 if "Single" in name_of(module) else 6
    usual, replaced = (
        module.linear(module.silu(e)).chunk(count, 1) for e in (emb, token_replace_emb)
    )
    shift, scale = torch.cat([usual[0], replaced[0]]), torch.cat([usual[1], replaced[1]])
    index = _first_frame_index(x, first_frame_num_tokens, usual[0], replaced[0])
    y = modulated(module.norm, x, scale, shift, index=index)
    # Stock concatenates two parts, so its result is contiguous whatever the norm gave.
    return y.contiguous(), *usual[2:], *replaced[2:]


@Recipe(
    stock,
    "Attention",
    processors=["HunyuanVideoAttnProcessor2_0"],
    restates=["diffusers.models.embeddings:apply_rotary_emb"],
    reviewed="c1af45a4 ace89c32",
)
def attention(
    attn: Any,
    hidden_states: Tokens,
    encoder_hidden_states: Tokens,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables = None,
) -> tuple[Tensor, Tensor]:
    video, text, split = hidden_states, encoder_hidden_states, hidden_states.shape[1]
    size, rope = (attn.heads, -1), real_rope(image_rotary_emb, video)
    if attn.add_q_proj is None:
        heads = _video_turns(
            stream(project(attn, joined(video, text)), size, attn.norm_q, attn.norm_k), rope, split
        )
    else:
        own = stream(project(attn, video), size, attn.norm_q, attn.norm_k, rope)
        heads = joint(
            own, stream(project_added(attn, text), size, attn.norm_added_q, attn.norm_added_k)
        )
        del own
    y = attend(stock, attn, *heads, attention_mask)
    y, text_y = y[:, :split], y[:, split:]
    if getattr(attn, "to_out", None) is not None:
        y = project_out(attn, y)
    return y, text_y if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text_y)


def _video_turns(both: Stream, rope: Rope | None, split: int) -> Heads:
    """One projection serves both streams, but only the video's tokens are rotated."""
    q, k, v, q_norm, k_norm = both[:5]
    parts = (slice(split), rope), (slice(split, None), None)
    # At other head sizes, PyTorch's order for a norm can depend on how many tokens it is given.
    dtype = both._replace(rope=rope).result_dtype()
    if q.shape[-1] != 128 or q.shape != k.shape or not dtype or may_need_gradients():
        q, k = (
            torch.cat([rotated(x[:, part], None, turn) for part, turn in parts], 1)
            for x in (normalised(q, q_norm), normalised(k, k_norm))
        )
        return q, k, v
    q_out, k_out = q.new_empty(q.shape, dtype=dtype), k.new_empty(k.shape, dtype=dtype)
    for part, turn in parts:
        out = q_out[:, part], k_out[:, part]
        QK_NORM_ROPE(head_fields(q[:, part], k[:, part], None, q_norm, k_norm, turn, dtype), out)
    return q_out, k_out, v


@Recipe(stock, "HunyuanVideoPatchEmbed", reviewed="c4a130f3")
def tokens(module: Any, hidden_states: Floats) -> Tensor:
    """Stock's stream stays transposed through all double blocks, which would slow each kernel."""
    x = module.proj(hidden_states).flatten(2).transpose(1, 2)
    # A gradient's layout follows the stream's, and decides the order of its sums.
    return x.contiguous() if module.__dict__[MARK].dense_streams and not may_need_gradients() else x


_GELU = ["torch.nn:GELU.forward"]
double_block = Recipe(stock, "HunyuanVideoTransformerBlock", reviewed="a64fb488")(_double_block)
single_block = Recipe(
    stock, "HunyuanVideoSingleTransformerBlock", restates=_GELU, reviewed="4a60d48a"
)(_single_block)
replacing_double_block = Recipe(
    stock, "HunyuanVideoTokenReplaceTransformerBlock", reviewed="66afc2a6"
)(_double_block)
replacing_single_block = Recipe(
    stock, "HunyuanVideoTokenReplaceSingleTransformerBlock", restates=_GELU, reviewed="e7331443"
)(_single_block)
replacing_norm = Recipe(stock, "HunyuanVideoTokenReplaceAdaLayerNormZero", reviewed="f359e64a")(
    _replacing_norm
)
replacing_single_norm = Recipe(
    stock, "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle", reviewed="ff3ce463"
)(_replacing_norm)

FAMILY = Family(
    blocks=[double_block, single_block, replacing_double_block, replacing_single_block],
    beside=[tokens, shared.ada_norm_continuous],
    parts=[
        *(attention, replacing_norm, replacing_single_norm),
        *(shared.ada_norm_zero, shared.ada_norm_single, shared.gelu_layer, *shared.NORMS),
    ],
    dense_streams=stock.HunyuanVideoTransformer3DModel,
    stream_readers=r"(transformer_blocks\.\d+|norm_out)(\.norm[12]?)*",
)
