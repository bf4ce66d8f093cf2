"""Ops that move elements of any dtype without changing a bit."""

import torch
from torch import Tensor

from ditfuse.ops.checks import check_broadcast, check_tensor
from ditfuse.ops.moves import CopyCall, ScatterCall, TriangleCall
from ditfuse.runtime.call import Result
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.validation import check_out

STRIDED_COPY = Operator("strided_copy", CopyCall)
RELAYOUT = Operator("relayout", CopyCall)
SLICE_SCATTER = Operator("slice_scatter", ScatterCall)
TRIL = Operator("tril", TriangleCall)


def strided_copy(src: Tensor, out: Tensor) -> Tensor:
    """`out[...] = src`, for any strides. `src` broadcasts to `out` and has its dtype."""
    check_tensor("src", src)
    check_tensor("out", out)
    if src.shape != out.shape:
        check_broadcast("src", src, out.shape)
        src = src.expand(out.shape)
    if torch.compiler.is_compiling():  # The compiler can fuse a copy that it sees.
        check_out("out", out, Result(src.shape, src.dtype, ()))
        return out.copy_(src)
    return STRIDED_COPY((src, "", 0), (out,))[0]


def tokens_to_heads(x: Tensor, heads: int, *, out: Tensor | None = None) -> Tensor:
    """Copies `[..., S, H * d]` to `[..., H, S, d]`. `x` may be a column slice of a projection."""
    return RELAYOUT((x, "heads", heads), (out,))[0]


def heads_to_tokens(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Copies `[..., H, S, d]` to `[..., S, H * d]`."""
    return RELAYOUT((x, "tokens", 0), (out,))[0]


def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src` in place of `start:end:step` along `dim`, as `torch.slice_scatter`.

    Each output element is written once, and the replaced part of `input` is not read.
    """
    check_tensor("input", input)
    check_tensor("src", src)
    _check_integers(dim, 0 if start is None else start, 0 if end is None else end, step)
    if src.dtype != input.dtype:
        src = src.to(input.dtype)
    return SLICE_SCATTER((input, src, dim, start, end, step), (out,))[0]


def tril(input: Tensor, diagonal: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`input` with zeros where column - row > `diagonal`, as `torch.tril`.

    Each output element is written once, and the zeroed part of `input` is not read.
    """
    _check_integers(diagonal)
    return TRIL((input, diagonal), (out,))[0]


def _check_integers(*values: object) -> None:
    for value in values:
        if not isinstance(value, (int, torch.SymInt)) and not hasattr(value, "__index__"):
            raise TypeError(f"a position is {value!r}; expected an integer")
