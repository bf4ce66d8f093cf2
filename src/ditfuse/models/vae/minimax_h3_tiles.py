"""MiniMax-H3's tiled decoding, with each piece written straight to its place.

Stock keeps all tiles and all clips until it joins them, which sets its peak of memory.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ditfuse.models.parts.blocks import gated
from ditfuse.patching.arguments import Maps
from ditfuse.patching.recipe import Declined
from ditfuse.patching.skipping import is_altered
from ditfuse.runtime.memo import reused

_BATCH = "tile_decode_batch_size"
"""From diffusers 0.44, the picture's VAE concatenates so many tiles for each call."""
NOTHING_TO_SAVE = Declined("")


def _is_regular(vae: Any) -> bool:
    """Whether each tile is known to come out at its nominal size."""
    sizes = (
        *(vae.tile_sample_min_height, vae.tile_sample_min_overlap_height),
        *(vae.tile_sample_min_width, vae.tile_sample_min_overlap_width),
    )
    whole = all(size > 0 and size % vae.spatial_compression_ratio == 0 for size in sizes)
    return (
        vae.use_tiling
        and whole
        and not (is_altered(vae.post_quant_conv) or is_altered(vae.decoder))
    )


def _shares(
    lines: int, axis: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    share = (torch.arange(lines, device=device, dtype=dtype) / lines).view(-1, *[1] * (-1 - axis))
    return 1 - share, share


def blend(vae: Any, a: Maps, b: Maps, blend_extent: int, dim: int) -> Tensor | Declined:
    """In three launches, where stock takes eight."""
    lines = min(a.shape[dim], b.shape[dim], blend_extent)
    if lines < 1 or dim >= 0 or a.ndim != b.ndim:
        return NOTHING_TO_SAVE
    fading, rising = reused(_shares, (), lines, dim, b.dtype, b.device)
    start, rest = b.split_with_sizes((lines, b.shape[dim] - lines), dim)
    blended = gated(a.narrow(dim, -lines, lines) * fading, start, rising)
    return torch.cat([blended, rest], dim) if rest.numel() else blended


def _tiles(vae: Any, z: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Each tile, blended with its neighbours and cropped, after the index of its place."""
    ratio = vae.spatial_compression_ratio
    tops, heights, below = vae._split_tiles(
        z.shape[-2] * ratio, vae.tile_sample_min_height, vae.tile_sample_min_overlap_height
    )
    lefts, widths, beside = vae._split_tiles(
        z.shape[-1] * ratio, vae.tile_sample_min_width, vae.tile_sample_min_overlap_width
    )
    latest: dict[int, Tensor] = {}  # For each column, its last tile before blending.
    for i, (top, height, lower) in enumerate(zip(tops, heights, [*below, 0])):
        rows = z[..., top // ratio : (top + height) // ratio, :]
        for j, (left, width, right) in enumerate(zip(lefts, widths, [*beside, 0])):
            tile = rows[..., left // ratio : (left + width) // ratio]
            tile = torch.cat([tile]) if hasattr(vae, _BATCH) else tile
            tile = unblended = vae.decoder(vae.post_quant_conv(tile))
            tile = vae._blend(latest[j], tile, below[i - 1], dim=-2) if i else tile
            tile = vae._blend(latest[j - 1], tile, beside[j - 1], dim=-1) if j else tile
            latest[j] = unblended
            place = (..., slice(top, top + height - lower), slice(left, left + width - right))
            yield place, tile[..., : height - lower, : width - right]


def _pixels(vae: Any, z: Tensor) -> list[int]:
    return [size * vae.spatial_compression_ratio for size in z.shape[-2:]]


def decode_picture(vae: Any, z: Maps) -> Tensor | Declined:
    if not _is_regular(vae) or getattr(vae, _BATCH, 1) != 1:
        return NOTHING_TO_SAVE
    picture = None
    for place, tile in _tiles(vae, z):
        if picture is None:
            picture = tile.new_empty(*tile.shape[:-2], *_pixels(vae, z))
        picture[place] = tile
    assert picture is not None
    return picture


def decode_video(vae: Any, z: Maps) -> Tensor | Declined:
    tokens, dropped, ratio = (
        vae.tokens_chunk_size,
        vae.config.token_drop,
        vae.temporal_compression_ratio,
    )
    given = z.shape[2]
    added = -(given + dropped) % tokens
    clips = (given + dropped + added) // tokens - 1
    if not (0 < dropped < tokens and clips > 0 and z.dim() == 5 and _is_regular(vae)):
        return NOTHING_TO_SAVE
    if added:
        z = torch.cat([z, z[:, :, -1:].repeat(1, 1, added, 1, 1)], 2)
    skipped, frames = vae.frame_pre_padding, tokens * ratio - vae.frame_pre_padding
    video = None
    for clip in range(clips):
        start, end = clip * frames, (clip + 1) * frames
        for place, tile in _tiles(
            vae, z[:, :, clip * tokens :][:, :, : tokens + vae.token_overlap]
        ):
            head, tail = (
                tile[:, :, skipped : tokens * ratio],
                tile[:, :, tokens * ratio + skipped :],
            )
            shared = tail.shape[2]
            if video is None:
                video = tile.new_empty(*tile.shape[:2], clips * frames + shared, *_pixels(vae, z))
            column = video[place]
            if clip:  # The last clip has left its tail where this one starts.
                earlier = column[:, :, start : start + shared]
                head = vae._blend(earlier, head, vae.frame_overlap, dim=-3)
            column[:, :, start:end], column[:, :, end : end + shared] = head, tail
            del tile, head, tail
    assert video is not None
    first = vae.config.clip_length % ratio or ratio  # The frames of a clip's first token.
    excess = sum(ratio if token % tokens else first for token in range(given, given + added))
    return video[:, :, :-excess] if added else video
