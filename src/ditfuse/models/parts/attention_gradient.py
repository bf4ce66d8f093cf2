"""PyTorch 2.11 runs cuDNN's attention backwards by the strides of the first gradient that it met.

It keeps that plan for the whole process, by the shapes and strides of q, k and v. FLUX's two kinds
of block share a plan but not their gradients' strides, so stock reads the wrong memory.

So each later gradient gets the first one's strides. The first stays as it is, and so as stock's:
a stock model may have made the plan, or may use it next.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

CUDNN_BACKWARD = "ScaledDotProductCudnnAttentionBackward0"

_FIRST_STRIDES: dict[Hashable, tuple[int, ...]] = {}


def _as_the_first(plan: Hashable, dense: tuple[int, ...], gradients: Any) -> Any:
    """PyTorch itself would lay an expanded or transposed gradient out as the result, `dense`."""
    dy, *rest = gradients
    if dy is None:
        return None
    is_usual = dy.stride(-1) == 1 and torch._debug_has_internal_overlap(dy) != 1
    strides = _FIRST_STRIDES.setdefault(plan, dy.stride() if is_usual else dense)
    if dy.stride() != strides:
        dy = dy.new_empty_strided(dy.shape, strides).copy_(dy)
    return dy, *rest


def keep_to_the_plan(result: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """For attention's `[B, S, H, d]` result."""
    for node, _ in getattr(result.grad_fn, "next_functions", ()):
        if type(node).__name__ == CUDNN_BACKWARD:
            sample, token, head, channel = layout = result.stride()
            if result.is_contiguous():  # Otherwise the backend may have given cuDNN copies.
                layout += q.stride() + k.stride() + v.stride()
            masked = None if mask is None else mask.shape
            plan = result.device, result.dtype, q.shape, k.shape, v.shape, masked, layout
            dense = sample, head, token, channel
            node.register_prehook(functools.partial(_as_the_first, plan, dense))
