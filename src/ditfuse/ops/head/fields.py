"""The operands of the head template: what is valid, and the reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks
from ditfuse.ops.norm import Norm, check_parameters, from_fields, normalise
from ditfuse.ops.rope import Rope, check_rope, rotate
from ditfuse.runtime.call import Result


class HeadFields(NamedTuple):
    q: Tensor
    k: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    q_weight: Tensor | None = None
    q_bias: Tensor | None = None
    k_weight: Tensor | None = None
    k_bias: Tensor | None = None
    pairing: str = ""
    rotary_dim: int | None = None
    rounding: str = ""
    q_kind: str = ""
    q_eps: float = 0.0
    q_rounding: str = ""
    k_kind: str = ""
    k_eps: float = 0.0
    k_rounding: str = ""
    dtype: torch.dtype | None = None  # Of the results, where it is not that of q.
    q_width: int | None = None
    k_width: int | None = None
    v: Tensor | None = None  # Copied to a third result, which saves a joint attention a launch.
    head_major: bool = False  # Stock normalises `[B, H, S, d]`, by which a gradient's sums go.

    @property
    def rope(self) -> Rope | None:
        if self.cos is None or self.sin is None:
            return None
        return Rope(self.cos, self.sin, self.pairing, self.rotary_dim, self.rounding)

    def streams(self) -> list[tuple[Tensor, Norm | None]]:
        q_norm = from_fields(
            self.q_weight, self.q_bias, self.q_kind, self.q_eps, self.q_rounding, self.q_width
        )
        k_norm = from_fields(
            self.k_weight, self.k_bias, self.k_kind, self.k_eps, self.k_rounding, self.k_width
        )
        return [(self.q, q_norm)] + ([] if self.k is None else [(self.k, k_norm)])

    def labels(self) -> Sequence[str]:
        first, prefix = ("x", "") if self.k is None else ("q", "q_")
        norms = (f"{prefix}norm.weight", f"{prefix}norm.bias", "k_norm.weight", "k_norm.bias")
        return (first, "k", "rope.cos", "rope.sin", *norms, "v")

    def check(self) -> list[Result]:
        q, results = self.q, []
        for name, (x, norm) in zip(self.labels(), self.streams()):
            checks.check_float(name, x)
            if x.dim() not in (3, 4):
                raise ValueError(
                    f"{name} has shape {list(x.shape)}; expected [B, S, H, d] or [S, H, d]"
                )
            if x.dtype != q.dtype:
                raise TypeError(f"k has dtype {x.dtype}; expected {q.dtype}, like q")
            if x.shape[:-2] != q.shape[:-2] or x.shape[-1] != q.shape[-1]:
                raise ValueError(
                    f"k has shape {list(x.shape)}; expected q's {list(q.shape)} but for the heads"
                )
            if norm:
                check_parameters(
                    "norm." if name == "x" else f"{name}_norm.", norm, norm_width(x, norm)
                )
            if rope := self.rope:
                check_rope(rope, name, x)
            results.append(Result(x.shape, self.dtype or x.dtype, (name,)))
        if self.v is not None:
            if self.k is None or (self.v.shape, self.v.dtype) != (self.k.shape, self.k.dtype):
                raise ValueError(f"v has shape {list(self.v.shape)}; expected k's shape and dtype")
            results.append(Result(self.v.shape, self.v.dtype, ("v",)))
        return results

    def reference(self) -> list[Tensor]:
        results = []
        for x, norm in self.streams():
            y = normalise(norm_rows(x, norm), norm).reshape(x.shape) if norm else x
            y = rotate(y, rope) if (rope := self.rope) else y
            results.append(y.to(self.dtype or x.dtype))
        return results if self.v is None else [*results, self.v]


def norm_width(x: Tensor, norm: Norm | None) -> int:
    """A norm spans all heads if its width or its parameters do."""
    if norm is None:
        return x.shape[-1]
    every_head = x.shape[-2] * x.shape[-1]
    widths = [norm.width, *(p.numel() for p in (norm.weight, norm.bias) if p is not None)]
    return every_head if every_head in widths else x.shape[-1]


def norm_rows(x: Tensor, norm: Norm) -> Tensor:
    return x if norm_width(x, norm) == x.shape[-1] else x.flatten(-2)
