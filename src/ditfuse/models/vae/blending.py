"""Blends the edges of a VAE's tiles. Stock takes four launches for each line of an edge."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ditfuse.patching.arguments import Maps
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.memo import reused
from ditfuse.runtime.overlap import is_plain

_METHODS = {
    "blend_t": (-3, "e052581b"),
    "blend_v": (-2, "58689159 7db29b32 f5bb3c42"),
    "blend_h": (-1, "058d66f3 4e73c45f e10abea8"),
}


def _shares(lines: int, axis: int, device: torch.device) -> tuple[Tensor, ...]:
    """Python's `1 - line / lines` and `line / lines`, in fp32 as PyTorch keeps such a factor."""
    counts = torch.arange(lines + 1, dtype=torch.float64, device=device)
    share = counts[:-1] / counts[-1]  # PyTorch would multiply by a number's reciprocal.
    return tuple(own.float().view(-1, *[1] * (-1 - axis)) for own in (1 - share, share))


def _blend(
    rank: int, axis: int, vae: Any, a: Maps, b: Maps, blend_extent: int
) -> Tensor | Declined:
    lines = min(a.shape[axis], b.shape[axis], blend_extent)
    alike = (a.ndim, a.dtype, a.device) == (rank, b.dtype, b.device) and is_plain(a) and is_plain(b)
    if not (alike and type(lines) is int and lines > 1) or torch.compiler.is_compiling():
        return Declined("")
    end, start = a.narrow(axis, -lines, lines), b.narrow(axis, 0, lines)
    if end.shape != start.shape or a.untyped_storage() is b.untyped_storage():
        return Declined("")
    shares = reused(_shares, (), lines, axis, b.device)
    terms = [torch.mul(x, share, out=torch.empty_like(x)) for x, share in zip((end, start), shares)]
    torch.add(*terms, out=start)
    return b


def blends(stock: ModuleType, model: str, rank: int) -> list[Recipe]:
    """The recipes for those of the three methods that the model has."""
    return [
        Recipe(stock, model, method=name, inherited=True, reviewed=reviewed)(
            functools.partial(_blend, rank, axis)
        )
        for name, (axis, reviewed) in _METHODS.items()
        if hasattr(getattr(stock, model), name)
    ]
