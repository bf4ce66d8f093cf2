"""The way from projections to attention and back that the recipes share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse.models.parts.attention_gradient import keep_to_the_plan
from ditfuse.models.parts.blocks import scaled
from ditfuse.models.parts.norms import called, fusable
from ditfuse.models.parts.projections import linears
from ditfuse.ops.head.call import APPLY_ROPE, QK_NORM_ROPE, head_fields
from ditfuse.ops.head.joint import JOINT_NORM_ROPE, concatenated, joint_fields
from ditfuse.ops.head.qk_norm_rope import apply_rope
from ditfuse.ops.norm import Norm, normalised_dtype
from ditfuse.ops.rope import Rope
from ditfuse.runtime.call import KERNEL_DTYPES
from ditfuse.runtime.memo import reused
from ditfuse.runtime.step import may_need_gradients

PROJECTIONS = ["_get_qkv_projections", "_get_projections"]
"""What `project` and `project_added` restate in the files of FLUX's generations."""

Tables = Sequence[Tensor] | None
Heads = tuple[Tensor, Tensor, Tensor]
"""q, k and v, each `[B, S, H, d]`."""


class Stream(NamedTuple):
    """The `[B, S, H, d]` projections of text or image tokens, and what is still to be applied."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_norm: Norm | None
    k_norm: Norm | None
    rope: Rope | None = None
    head_major: bool = False
    """Stock gives its norms `[B, H, S, d]`."""

    def result_dtype(self) -> torch.dtype | None:
        """That of q and k after their norms, if one kernel can take them both."""
        q, k, _, q_norm, k_norm, rope, _ = self
        own, other = q.shape, k.shape  # They may differ in their number of heads.
        alike = own == other or (own[0], own[1], own[3]) == (other[0], other[1], other[3])
        if not (alike and q.dtype == k.dtype and _fits(rope, q)):
            return None
        dtype = normalised_dtype(q.dtype, q_norm)
        fits = q.stride() == k.stride() or _fits(None, k)
        return dtype if fits and dtype == normalised_dtype(k.dtype, k_norm) else None


def project(attn: Any, x: Tensor) -> list[Tensor]:
    return linears(x, attn.to_q, attn.to_k, attn.to_v)


def project_added(attn: Any, text: Tensor) -> list[Tensor]:
    return linears(text, attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)


def stream(
    projections: Sequence[Tensor],
    heads: tuple[int, int],
    q_module: nn.Module | None,
    k_module: nn.Module | None,
    rope: Rope | None = None,
    head_major: bool = False,
) -> Stream:
    """`heads` is their number and size, with -1 for the one that stock reads off the tensor."""
    q, k, v = map(torch.unflatten, projections, (-1,) * 3, (heads,) * 3)
    q_norm = None if q_module is None else fusable(q_module, q)
    q = q if q_norm or q_module is None else called(q_module, q, head_major)
    k_norm = None if k_module is None else fusable(k_module, k)
    k = k if k_norm or k_module is None else called(k_module, k, head_major)
    return Stream(q, k, v, q_norm, k_norm, rope, head_major)


def across_heads(module: nn.Module, x: Tensor, heads: int) -> tuple[Tensor, Norm | None]:
    """`absorb` for a norm over all heads, with `[B, S, H * d]` split into them."""
    norm = fusable(module, x)
    return torch.unflatten(x if norm else module(x), 2, (heads, -1)), norm


def _fits(rope: Rope | None, x: Tensor) -> bool:
    """Whether stock's rotation of `x` has x's shape, and the layout and rounding of a kernel's."""
    sample, token, head, channel = x.stride()
    if not sample >= token >= head >= channel == 1 or x.dtype not in KERNEL_DTYPES:
        return False
    return rope is None or rope.cos.ndim == 2 or rope.cos.shape[0] in (1, x.shape[0])


def normalised(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return scaled(x if norm.width == x.shape[-1] else x.flatten(-2), norm=norm).view(x.shape)


def rotated(
    x: Tensor, norm: Norm | None, rope: Rope | None, in_fp32: bool = True, head_major: bool = False
) -> Tensor:
    """`rope(norm(x))` for any operands. Most models rotate `x.float()`, and some `x` itself."""
    if (rope or (norm and head_major)) and _fits(rope, x):
        dtype = normalised_dtype(x.dtype, norm)
        call = head_fields(x, None, None, norm, None, rope, dtype, head_major)
        return APPLY_ROPE(call, (None,))[0]
    x = normalised(x, norm)
    if rope is None:
        return x
    if rope.cos.ndim > 2 and x.shape[0] == 1:
        x = x.expand(rope.cos.shape[0], -1, -1, -1)
    wide = x.float() if in_fp32 and x.dtype == torch.float64 else x  # Others are promoted.
    # Stock's result keeps x's order of axes, by which attention chooses its kernel.
    return apply_rope(wide, rope, out=torch.empty_like(wide)).to(x.dtype)


def queries_and_keys(part: Stream, in_fp32: bool = True) -> Heads:
    """One stream's normalised and rotated q and k, and its v."""
    q, k, v, q_norm, k_norm, rope, head_major = part
    if dtype := part.result_dtype():
        call = head_fields(q, k, None, q_norm, k_norm, rope, dtype, head_major)
        q, k = QK_NORM_ROPE(call, (None, None))
        return q, k, v
    options = rope, in_fp32, head_major
    return rotated(q, q_norm, *options), rotated(k, k_norm, *options), v


def _alike(first: Stream, second: Stream) -> bool:
    """Whether the two streams can go into joint buffers as they are."""
    (q, k, v), (other_q, other_k, other_v) = first[:3], second[:3]
    shape, other = q.shape, other_q.shape
    return (
        q.dtype == k.dtype == v.dtype == other_q.dtype == other_k.dtype == other_v.dtype
        and shape == k.shape == v.shape
        and other == other_k.shape == other_v.shape
        and (shape[0], shape[2], shape[3]) == (other[0], other[2], other[3])
    )


def _split_rope(cos: Tensor, sin: Tensor, first: int) -> tuple[Rope, Rope]:
    if cos.shape[0] == 1:  # One position serves every token.
        return Rope(cos, sin), Rope(cos, sin)
    return Rope(cos[:first], sin[:first]), Rope(cos[first:], sin[first:])


def joint(first: Stream, second: Stream, tables: Tables = None) -> Heads:
    """Two streams' tokens in turn, each written straight to its place. `tables` turn them all."""
    dtype = first.result_dtype()
    if not (dtype and dtype == second.result_dtype() and _alike(first, second)):
        q, k, v = concatenated(queries_and_keys(first), queries_and_keys(second), first.head_major)
        rope = None if tables is None else Rope(tables[0], tables[1])
        return rotated(q, None, rope), rotated(k, None, rope), v

    ropes = first.rope, second.rope
    if tables is not None:
        ropes = reused(_split_rope, tables, first.q.shape[1])
    options = dtype, first.head_major and may_need_gradients()
    own = head_fields(*first[:5], ropes[0], *options), head_fields(*second[:5], ropes[1], *options)
    q, k, v = JOINT_NORM_ROPE(joint_fields(*own), (None, None, None))
    return q, k, v


def at_least_fp32(tables: Sequence[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin as diffusers' `apply_rotary_emb` meets them: beside `like.float()`."""
    cos, sin = tables
    dtype = cos.dtype
    if cos.device != like.device or dtype.itemsize < 4 or sin.dtype != dtype:
        dtype = torch.promote_types(torch.promote_types(dtype, sin.dtype), torch.float32)
        cos, sin = cos.to(like.device, dtype), sin.to(like.device, dtype)
    return cos, sin


def real_rope(tables: Tables, like: Tensor) -> Rope | None:
    """What diffusers' `apply_rotary_emb` does with these tables."""
    return None if tables is None else Rope(*at_least_fp32(tables, like))


def matrix_rope(matrices: Tensor) -> Rope:
    """The product of each pair of channels with a matrix of `[B, S, 1, d / 2, 2, 2]`."""
    sin = torch.stack([-matrices[..., 0, 1], matrices[..., 1, 0]], -1)
    return Rope(matrices.diagonal(0, -2, -1).flatten(-2), sin.flatten(-2))


def mask_by_head(attn: Any, mask: Tensor | None, context: Tensor) -> Tensor | None:
    if mask is None:
        return None
    batch, tokens, _ = context.shape
    prepared = attn.prepare_attention_mask(mask, tokens, batch)
    return prepared.view(batch, attn.heads, -1, prepared.shape[-1])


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
    if result.requires_grad:
        keep_to_the_plan(result, q, k, v, mask)
    result = result.flatten(2, 3)
    return result if result.dtype == q.dtype else result.to(q.dtype)


def project_out(attn: Any, x: Tensor) -> Tensor:
    """The output linear and its dropout. Stock calls no module after those two."""
    first, *rest = attn.to_out._modules.values()
    return rest[0](first(x)) if rest else first(x)


def apart(y: Tensor, first: int) -> Sequence[Tensor]:
    """So many tokens, and the rest. Their gradients are concatenated, and not padded and added."""
    return y.split_with_sizes((first, y.shape[1] - first), 1)


def project_dense(attn: Any, y: Tensor, text: int) -> tuple[Tensor, Tensor]:
    """Both streams' output linears, on copies as in stock: a strided input changes their bits."""
    text_y, y = apart(y, text)
    return project_out(attn, y.contiguous()), attn.to_add_out(text_y.contiguous())


def flux_heads(
    stock: Any,
    attn: Any,
    image: Tensor,
    text: Tensor | None,
    tables: Tables,
    by_count: bool = False,
) -> Heads:
    """q, k and v in both generations of FLUX: text first, and one table for all tokens.

    With `by_count`, stock takes the number of heads from the module, and not their size.
    """
    if attn.fused_projections:
        projections = stock._get_qkv_projections(attn, image, text)
    else:
        projections = project(attn, image) + ([] if text is None else project_added(attn, text))
    rope = real_rope(tables, image) if text is None else None
    heads = (attn.heads, -1) if by_count else (-1, attn.head_dim)
    own = stream(projections[:3], heads, attn.norm_q, attn.norm_k, rope)
    if text is None:
        return queries_and_keys(own)
    added = stream(projections[3:], heads, attn.norm_added_q, attn.norm_added_k)
    return joint(added, own, None if tables is None else at_least_fp32(tables, image))
