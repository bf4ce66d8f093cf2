"""The way from projections to attention that the recipes share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse.models.parts.blocks import absorb, is_idle
from ditfuse.ops.head.qk_norm_rope import qk_norm_rope
from ditfuse.ops.layout import strided_copy
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.patching.views import reused

Tables = Sequence[Tensor] | None


class Stream(NamedTuple):
    """The `[B, S, H, d]` projections of text or image tokens, and what is still to be applied."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_norm: Norm | None
    k_norm: Norm | None
    rope: Rope | None = None


def stream(
    projections: Sequence[Tensor],
    size: int,
    q_module: nn.Module | None,
    k_module: nn.Module | None,
    rope: Rope | None = None,
    head_major: bool = False,
) -> Stream:
    """Heads are counted from the tensors, because tensor parallelism leaves `attn.heads` stale."""
    q, k, v = [torch.unflatten(x, 2, (-1, size)) for x in projections]
    (q, q_norm), (k, k_norm) = absorb(q_module, q, head_major), absorb(k_module, k, head_major)
    return Stream(q, k, v, q_norm, k_norm, rope)


def across_heads(module: nn.Module, x: Tensor, heads: int) -> tuple[Tensor, Norm | None]:
    """`absorb` for a norm over all heads, with `[B, S, H * d]` split into them."""
    x, norm = absorb(module, x)
    if norm and norm.weight is None:  # Only a weight tells the kernel to span the heads.
        x, norm = module(x), None
    return x.unflatten(2, (heads, -1)), norm


def qkv(*streams: Stream, cat_v: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Normalised and rotated q and k, and v. Several streams go straight into joint buffers.

    `cat_v` suits blocks that the host bounds: `cat` is one launch for all, but slow on strided v.
    """
    if len(streams) == 1:
        q, k, v, q_norm, k_norm, rope = streams[0]
        return *qk_norm_rope(q, k, q_norm=q_norm, k_norm=k_norm, rope=rope), v
    lengths = [part.q.shape[1] for part in streams]
    (q, q_outs), (k, k_outs) = _joint(streams[0].q, lengths), _joint(streams[0].k, lengths)
    for part, out in zip(streams, zip(q_outs, k_outs)):
        qk_norm_rope(
            part.q, part.k, q_norm=part.q_norm, k_norm=part.k_norm, rope=part.rope, out=out
        )
    if cat_v:
        return q, k, torch.cat([part.v for part in streams], 1)
    v, v_outs = _joint(streams[0].v, lengths)
    for part, v_out in zip(streams, v_outs):
        strided_copy(part.v, v_out)
    return q, k, v


def _joint(like: Tensor, lengths: list[int]) -> tuple[Tensor, Sequence[Tensor]]:
    """A buffer for the tokens of all streams, and each stream's slice of it."""
    batch, _, heads, size = like.shape
    buffer = like.new_empty((batch, sum(lengths), heads, size))
    return buffer, buffer.split_with_sizes(lengths, 1)


def real_rope(tables: Tables, like: Tensor) -> Rope | None:
    """What diffusers' `apply_rotary_emb` does with these tables."""
    if tables is None:
        return None
    cos, sin = tables
    if cos.device != like.device or cos.dtype.itemsize < 4:
        cos, sin = cos.to(like.device).float(), sin.to(like.device).float()
    return Rope(cos, sin)


def _split_rope(cos: Tensor, sin: Tensor, text: int) -> tuple[Rope, Rope]:
    return Rope(cos[:text], sin[:text]), Rope(cos[text:], sin[text:])


def attend(
    stock: Any,
    attn: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    parallel: bool = True,
) -> Tensor:
    """`[B, S, H * d]` from diffusers' dispatcher, with the live processor's backend and ranks."""
    processor = attn.processor
    result = stock.dispatch_attention_fn(
        q,
        k,
        v,
        attn_mask=mask,
        backend=processor._attention_backend,
        parallel_config=processor._parallel_config if parallel else None,
    )
    result = result.flatten(2, 3)
    return result if result.dtype == q.dtype else result.to(q.dtype)


def project_out(attn: Any, x: Tensor) -> Tensor:
    """The output linear and its dropout."""
    for module in attn.to_out:
        x = x if is_idle(module) else module(x)
    return x


def project_dense(attn: Any, y: Tensor, text: int) -> tuple[Tensor, Tensor]:
    """Both streams' output linears, on copies as in stock: a strided input changes their bits."""
    text_y, y = y.tensor_split((text,), 1)
    return project_out(attn, y.contiguous()), attn.to_add_out(text_y.contiguous())


def flux_qkv(
    stock: Any, attn: Any, image: Tensor, text: Tensor | None, tables: Tables
) -> tuple[Tensor, Tensor, Tensor]:
    """`qkv` in both generations of FLUX: text first, and one table for all tokens."""
    projections = stock._get_qkv_projections(attn, image, text)
    size, rope, text_rope = attn.head_dim, real_rope(tables, image), None
    if text is None:
        return qkv(stream(projections[:3], size, attn.norm_q, attn.norm_k, rope))
    if rope:
        text_rope, rope = reused(_split_rope, (rope.cos, rope.sin), text.shape[1])
    own = stream(projections[:3], size, attn.norm_q, attn.norm_k, rope)
    return qkv(stream(projections[3:], size, attn.norm_added_q, attn.norm_added_k, text_rope), own)
