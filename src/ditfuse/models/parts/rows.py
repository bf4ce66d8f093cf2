"""Where the host decides, a block keeps its tokens as `[B * S, D]` rows.

The kernels stay stock's. A linear then makes no views of its own, and a head needs just one.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ditfuse.models.parts.norms import kernel_pays
from ditfuse.patching.record import has_only
from ditfuse.runtime.step import may_need_gradients

BY_TOKEN = frozenset({nn.Linear, nn.LayerNorm, nn.Dropout, nn.ModuleList})
"""PyTorch's classes that treat each token on its own."""


def suit(block: Any, classes: frozenset[type], x: Tensor) -> bool:
    """It may have only those classes. Views by strides would give gradients other layouts."""
    is_plain = not kernel_pays(x, dearer=2) and has_only(block, classes) and type(x) is Tensor
    return is_plain and not may_need_gradients()


def by_head(batch: int, heads: int, *projections: Tensor) -> list[Tensor]:
    """Each as `[B, H, S, d]`."""
    found = []
    for y in projections:
        (rows, width), (row, column) = y.shape, y.stride()
        tokens, size = rows // batch, width // heads
        strides = tokens * row, size * column, row, column
        found.append(y.as_strided((batch, heads, tokens, size), strides))
    return found


def projected(linear: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """The linear's rows for attention's `[B, H, S, d]`."""
    batch, heads, tokens, size = y.shape
    width = heads * size
    if y.stride() == (tokens * width, size, width, 1):
        return linear(y.as_strided((batch * tokens, width), (width, 1)))
    # A linear adds its bias in another way if this is not contiguous.
    return linear(y.transpose(1, 2).reshape(batch, tokens, width)).flatten(0, 1)


def added(branch: Tensor, x: Tensor) -> Tensor:
    """Their sum, in the memory of a branch that no other code has seen."""
    return branch.add_(x) if branch.dtype is x.dtype and branch.shape == x.shape else branch + x
