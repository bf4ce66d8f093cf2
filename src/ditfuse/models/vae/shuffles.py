"""Spreads each position's channels over a block of positions, in one channels-last copy.

Stock repeats, permutes and slices planar maps for that, in a pass each.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.models.vae.convolution import ALIGNMENT
from ditfuse.ops.layout import strided_copy

Block = Sequence[int]
"""Its frames, rows and columns."""


def as_stock(x: Tensor, block: Block, skipped: int, repeats: int = 1, tiles: int = 1) -> Tensor:
    """Stock's result. It repeats each channel before the shuffle, or all of them after it."""
    x = x.repeat_interleave(repeats, 1) if repeats > 1 else x
    x = x.reshape(len(x), -1, *block, *x.shape[2:]).permute(0, 1, 5, 2, 6, 3, 7, 4)
    x = x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
    return (x.repeat(1, tiles, 1, 1, 1) if tiles > 1 else x)[:, :, skipped:]


def can_repeat(block: Block, repeats: int) -> bool:
    """Whether just the last axes of a block share a channel."""
    return any(repeats == math.prod(block[first:]) for first in range(len(block) + 1))


def blocks_of(x: Tensor, block: Block, repeats: int = 1, tiles: int = 1) -> Tensor:
    """A view of `[B, C, T, H, W]` as `[B, T, t, H, h, W, w, tiles, channels]`.

    An axis of the block that only `repeats` has size 1.
    """
    distinct, sizes = math.prod(block) // repeats, []
    for size in block:
        sizes.append(size if distinct > 1 else 1)
        distinct //= sizes[-1]
    return x.unflatten(1, (tiles, -1, *sizes)).permute(0, 6, 3, 7, 4, 8, 5, 1, 2)


def spread(block: Block, skipped: int, first: Tensor, second: Tensor | None = None) -> Tensor:
    """The map of those `blocks_of`, or of their sum, without its first `skipped` frames."""
    batch, frames, _, height, _, width, _, tiles, channels = first.shape
    shape = batch, frames, block[0], height, block[1], width, block[2], tiles, channels
    if second is None:
        y = strided_copy(first, first.new_empty(shape))
    else:
        y = torch.add(
            first, second, out=first.new_empty(shape, dtype=torch.result_type(first, second))
        )
    y = y.view(batch, frames * block[0], height * block[1], width * block[2], -1)[:, skipped:]
    return (y.clone() if y.data_ptr() % ALIGNMENT else y).movedim(-1, 1)
