"""MiniMax-H3's tiled decoding, with each piece written straight to its place.

Stock keeps all tiles and all clips until it joins them, which sets its peak of memory.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from ditfuse.models.parts.blocks import gated
from ditfuse.models.vae.minimax_h3_pairs import in_pairs, may_pair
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


def _spans(vae: Any, z: Tensor) -> list[list[tuple[int, int, int]]]:
    """For each row of tiles and each column: its start, its size, and its overlap with the next."""
    sizes = vae.tile_sample_min_height, vae.tile_sample_min_width
    overlaps = vae.tile_sample_min_overlap_height, vae.tile_sample_min_overlap_width
    splits = map(vae._split_tiles, _pixels(vae, z), sizes, overlaps)
    return [[*zip(starts, lengths, [*shared, 0])] for starts, lengths, shared in splits]


def _latents(vae: Any, z: Tensor) -> Iterator[Tensor]:
    """Each tile as the decoder takes it."""
    ratio = vae.spatial_compression_ratio
    for (top, height, _), (left, width, _) in product(*_spans(vae, z)):
        rows = z[..., top // ratio : (top + height) // ratio, :]
        tile = rows[..., left // ratio : (left + width) // ratio]
        yield vae.post_quant_conv(torch.cat([tile]) if hasattr(vae, _BATCH) else tile)


def _placed(vae: Any, z: Tensor, decoded: Iterator[Tensor]) -> Iterator[tuple[Any, Tensor]]:
    """A clip's tiles, each blended with its neighbours and cropped, after its place's index."""
    rows, columns = _spans(vae, z)
    latest: dict[int, Tensor] = {}  # For each column, its last tile before blending.
    for i, (top, height, lower) in enumerate(rows):
        for j, (left, width, right) in enumerate(columns):
            tile = unblended = next(decoded)
            tile = vae._blend(latest[j], tile, rows[i - 1][2], dim=-2) if i else tile
            tile = vae._blend(latest[j - 1], tile, columns[j - 1][2], dim=-1) if j else tile
            latest[j] = unblended
            place = (..., slice(top, top + height - lower), slice(left, left + width - right))
            yield place, tile[..., : height - lower, : width - right]


def _pixels(vae: Any, z: Tensor) -> list[int]:
    return [size * vae.spatial_compression_ratio for size in z.shape[-2:]]


def decode_picture(vae: Any, z: Maps) -> Tensor | Declined:
    if not _is_regular(vae) or getattr(vae, _BATCH, 1) != 1:
        return NOTHING_TO_SAVE
    picture = None
    for place, tile in _placed(vae, z, map(vae.decoder, _latents(vae, z))):
        if picture is None:
            picture = tile.new_empty(*tile.shape[:-2], *_pixels(vae, z))
        picture[place] = tile
    assert picture is not None
    return picture


def _has_room_for_pairs(vae: Any, clip: Tensor, frames: int) -> bool:
    """Stock ends with two copies of the video, and we with one. A pair must fit the difference."""
    config, (rows, columns) = vae.config, _spans(vae, clip)
    width = config.decoder_num_attention_heads * config.decoder_attention_head_dim
    area, tile = math.prod(_pixels(vae, clip)), rows[0][1] * columns[0][1]
    tokens = clip.shape[2] * tile // vae.spatial_compression_ratio**2
    # Of a block's fp32 stream, each element counts twice.
    working = 2 * tokens * width * (3 * config.decoder_ffn_mult + 6)
    kept = (len(columns) + 2) * tile * clip.shape[2] * vae.temporal_compression_ratio
    return working <= config.out_channels * (frames * area - kept)


def _decoded(vae: Any, clips: Sequence[Tensor], frames: int) -> Iterator[Tensor]:
    latents = chain.from_iterable(_latents(vae, clip) for clip in clips)
    first = next(latents)
    pairs = _has_room_for_pairs(vae, clips[0], frames) and may_pair(vae.decoder, first)
    latents = chain([first], latents)
    return in_pairs(vae.decoder, latents) if pairs else map(vae.decoder, latents)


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
    parts = [z[:, :, clip * tokens :][:, :, : tokens + vae.token_overlap] for clip in range(clips)]
    video, decoded = None, _decoded(vae, parts, clips * frames)
    for clip in range(clips):
        start, end = clip * frames, (clip + 1) * frames
        for place, tile in _placed(vae, z, decoded):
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
