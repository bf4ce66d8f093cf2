"""The diffusion kernels of SGLang 0.5.9 to 1.0, by their names and signatures, as ditfuse's ops.

The results have eager PyTorch's bits, which may differ from SGLang's in the last places. Tile sizes
are accepted and ignored. docs/sglang.md lists the other differences.
"""

from typing import Any

import torch
from torch import Tensor

from ditfuse.ops.checks import check_axes, check_tensor
from ditfuse.ops.head.qk_norm_rope import apply_rope
from ditfuse.ops.layout import strided_copy
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import modulate, residual_modulate
from ditfuse.ops.row.plain_norms import rms_norm
from ditfuse.runtime.call import Result
from ditfuse.runtime.validation import check_out

__all__ = [
    "apply_rotary_embedding",
    "fuse_layernorm_scale_shift_gate_select01_kernel",
    "fuse_residual_layernorm_scale_shift_gate_select01_kernel",
    "fuse_scale_shift_gate_select01_kernel",
    "fuse_scale_shift_kernel",
    "layer_norm_fn",
    "norm_infer",
    "rms_norm_fn",
    "triton_one_pass_rms_norm",
]


def fuse_scale_shift_kernel(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    scale_constant: float = 1.0,
    block_l: int = 128,
    block_c: int = 128,
) -> Tensor:
    """`x * (scale_constant + scale) + shift` for `x` of shape `[B, L, C]`.

    A parameter is a scalar, `[B, C]`, `[B, L, C]`, or `[B, F, 1, C]` for F equal runs of tokens.
    """
    if x.dim() != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [B, L, C]")
    frames = next((p.shape[1] for p in (scale, shift) if p.dim() == 4), 1)
    if frames < 1 or x.shape[1] % frames:
        raise ValueError(
            f"scale and shift have {frames} frames; expected a divisor of x's {x.shape[1]} tokens"
        )

    def by_frame(tensor: Tensor) -> Tensor:
        if tensor.dim() == 3 and tensor.shape[1] == x.shape[1]:
            return tensor.unflatten(1, (frames, x.shape[1] // frames))
        return (
            tensor[(slice(None), *(None,) * (4 - tensor.dim()))]
            if tensor.dim() in (2, 3)
            else tensor
        )

    if scale_constant not in (0, 1):
        scale = scale_constant + scale
    return modulate(
        by_frame(x), by_frame(scale), by_frame(shift), plus_one=scale_constant == 1
    ).flatten(1, 2)


def fuse_scale_shift_gate_select01_kernel(
    x: Tensor,
    scale0: Tensor,
    shift0: Tensor,
    gate0: Tensor,
    scale1: Tensor,
    shift1: Tensor,
    gate1: Tensor,
    index: Tensor,
    block_l: int = 128,
    block_c: int = 128,
) -> tuple[Tensor, Tensor]:
    """`(x * (1 + scale) + shift, gate)`, with the second set of `[B, C]` where `index` is not 0."""
    scale, shift, gate, picks = _two_sets(x, index, scale0, scale1, shift0, shift1, gate0, gate1)
    return modulate(x, scale, shift, index=picks), gate


def fuse_layernorm_scale_shift_gate_select01_kernel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale0: Tensor,
    shift0: Tensor,
    gate0: Tensor,
    scale1: Tensor,
    shift1: Tensor,
    gate1: Tensor,
    index: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`fuse_scale_shift_gate_select01_kernel` of `layer_norm(x)`, in one pass."""
    scale, shift, gate, picks = _two_sets(x, index, scale0, scale1, shift0, shift1, gate0, gate1)
    return modulate(x, scale, shift, norm=Norm("layer", eps, weight, bias), index=picks), gate


def fuse_residual_layernorm_scale_shift_gate_select01_kernel(
    x: Tensor,
    residual: Tensor,
    residual_gate: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale0: Tensor,
    shift0: Tensor,
    gate0: Tensor,
    scale1: Tensor,
    shift1: Tensor,
    gate1: Tensor,
    index: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same of `residual + residual_gate * x`. Returns that, then the sum, then the gate."""
    scale, shift, gate, picks = _two_sets(x, index, scale0, scale1, shift0, shift1, gate0, gate1)
    for name, tensor in (("residual", residual), ("residual_gate", residual_gate)):
        check_tensor(name, tensor)
        check_out(name, tensor, Result(x.shape, tensor.dtype))
    # With an index, an op would pick rows of this gate too, so the product is a pass of its own.
    update = modulate(x, residual_gate, plus_one=False)
    norm = Norm("layer", eps, weight, bias)
    total, y = residual_modulate(update, residual, None, scale, shift, norm=norm, index=picks)
    return y, total, gate


def _two_sets(x: Tensor, index: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """The rows of both scales and of both shifts, each token's gate, and each token's row."""
    if x.dim() != 3 or index.shape != x.shape[:2]:
        raise ValueError(
            f"x and index have shapes {list(x.shape)} and {list(index.shape)}; "
            "expected [B, L, C] and [B, L]"
        )
    batch, _, width = x.shape
    names = ("scale0", "scale1", "shift0", "shift1", "gate0", "gate1")
    for name, parameter in zip(names, parameters):
        if parameter.shape not in ((batch, width), (1, width)):
            raise ValueError(f"{name} has shape {list(parameter.shape)}; expected {[batch, width]}")
    rows = [parameter.expand(batch, width) for parameter in parameters]
    scale, shift, gate = torch.cat(rows[:2]), torch.cat(rows[2:4]), torch.cat(rows[4:])
    picks = torch.arange(batch, device=x.device)[:, None] + batch * (index != 0)
    return scale, shift, gate.to(x.dtype)[picks], picks


def apply_rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates `[B, S, H, d]` or `[S, H, d]` by the first S rows of `[N, d / 2]` tables.

    As in SGLang, the pairs are adjacent whatever `interleaved` says. It only means that tables of
    width `d` hold each value twice; without it, their first half is used. A table may also be
    `[N, 1, d / 2]`.
    """
    check_axes("x", x, 3)
    cos, sin = _for_tokens(cos, x.shape[-3]), _for_tokens(sin, x.shape[-3])
    if cos.shape[-1] == x.shape[-1]:
        entries = slice(None, None, 2) if interleaved else slice(x.shape[-1] // 2)
        cos, sin = cos[..., entries], sin[..., entries]
    return apply_rope(x, Rope(cos, sin, rounding="addcmul"))


def _for_tokens(table: Tensor, tokens: int) -> Tensor:
    check_axes("a table", table, 2)
    if table.dim() == 3 and table.shape[1] == 1 and len(table) >= tokens:
        table = table[:, 0]
    return table[:tokens] if table.dim() == 2 else table


def triton_one_pass_rms_norm(x: Tensor, w: Tensor, eps: float = 1e-6) -> Tensor:
    """RMSNorm over the last axis."""
    return rms_norm(x, w, eps)


def norm_infer(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_rms_norm: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """LayerNorm or RMSNorm over the last axis."""
    return layer_norm_fn(x, weight, bias, eps=eps, is_rms_norm=is_rms_norm, out=out)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """The norm of `dropout(x * rowscale) + dropout(x1) + residual`.

    Returns the norm alone, or a tuple that goes on with: its second affine form, given `weight1`;
    the sum, given `residual` or `prenorm`; the masks of x and x1, given `return_dropout_mask`.
    """
    for name, tensor in {
        "residual": residual,
        "x1": x1,
        "out": out,
        "residual_out": residual_out,
    }.items():
        if tensor is not None:
            check_out(name, tensor, Result(x.shape, tensor.dtype))
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected 0 or more, and less than 1")
    if rowscale is not None and rowscale.numel() * x.shape[-1] != x.numel():
        raise ValueError(
            f"rowscale has shape {list(rowscale.shape)}; expected {list(x.shape[:-1])}"
        )

    def norm(weight: Tensor | None, bias: Tensor | None) -> Norm:
        if zero_centered_weight and weight is not None:
            weight = weight.float() + 1
        return Norm("rms" if is_rms_norm else "layer", eps, weight, bias)

    y_dtype = out.dtype if out is not None else out_dtype or x.dtype
    stored = residual if residual_out is None else residual_out
    sum_dtype = (
        stored.dtype if stored is not None else torch.float32 if residual_in_fp32 else x.dtype
    )
    total, masks = _branch(x, x1, rowscale, dropout_p)
    if total.dtype != y_dtype or total.dtype != sum_dtype:
        total = total.float()

    def own(buffer: Tensor | None) -> Tensor | None:
        """The caller's buffer, if a kernel can write to it directly."""
        return (
            buffer
            if buffer is not None and buffer.dtype == total.dtype and weight1 is None
            else None
        )

    keeps_sum = prenorm or stored is not None
    if residual is None:
        y = modulate(total, None, norm=norm(weight, bias), out=None if keeps_sum else own(out))
    else:
        outs = own(residual_out), own(out)
        total, y = residual_modulate(total, residual, None, None, norm=norm(weight, bias), out=outs)
    second = (
        [] if weight1 is None else [modulate(total, None, norm=norm(weight1, bias1)).to(y_dtype)]
    )
    if keeps_sum:
        if total is x and out is not None and residual_out is None:
            total = x.clone()  # `out` may be any view of x, and is written next.
        total = _deliver(total, sum_dtype, residual_out)
    results = [_deliver(y, y_dtype, out), *second]
    if prenorm or residual is not None:
        results.append(total)
    if return_dropout_mask:
        results += masks
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm=True`."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, True, return_dropout_mask, out_dtype, out,
        residual_out,
    )  # fmt: skip


def _branch(
    x: Tensor, x1: Tensor | None, rowscale: Tensor | None, dropout_p: float
) -> tuple[Tensor, list[Any]]:
    """What is added to the residual, and the two dropout masks. The rare parts run in PyTorch."""
    if rowscale is not None:
        x = x.float() * rowscale.reshape(*x.shape[:-1], 1)
    terms, masks = [x] if x1 is None else [x.float(), x1], []
    if dropout_p:
        masks = [torch.rand_like(term, dtype=torch.float32) >= dropout_p for term in terms]
        terms = [
            torch.where(mask, term.float() / (1 - dropout_p), 0) for term, mask in zip(terms, masks)
        ]
    return sum(terms[1:], terms[0]), [*masks, None, None][:2]


def _deliver(result: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return result.to(dtype) if out is None or out is result else strided_copy(result.to(dtype), out)
