"""MiniMax-H3's tiled decoding, with each piece written straight to its place.

Stock keeps all tiles and all clips until it joins them, which sets its peak of memory.
"""

from typing import Any

import torch
from torch import Tensor

from ditfuse.patching.arguments import Maps
from ditfuse.patching.recipe import Declined
from ditfuse.patching.skipping import is_altered

NOTHING_TO_SAVE = Declined("")


def _is_regular(vae: Any) -> bool:
    """Whether each tile is known to come out at its nominal size."""
    sizes = (
        *(vae.tile_sample_min_height, vae.tile_sample_min_overlap_height),
        *(vae.tile_sample_min_width, vae.tile_sample_min_overlap_width),
    )
    whole = all(size > 0 and size % vae.spatial_compression_ratio == 0 for size in sizes)
    return whole and not (is_altered(vae.post_quant_conv) or is_altered(vae.decoder))


def decode_tiles(vae: Any, z: Maps) -> Tensor | Declined:
    if not (vae.use_tiling and _is_regular(vae)):
        return NOTHING_TO_SAVE
    ratio = vae.spatial_compression_ratio
    size = (z.shape[-2] * ratio, z.shape[-1] * ratio)
    tops, heights, above = vae._split_tiles(
        size[0], vae.tile_sample_min_height, vae.tile_sample_min_overlap_height
    )
    lefts, widths, beside = vae._split_tiles(
        size[1], vae.tile_sample_min_width, vae.tile_sample_min_overlap_width
    )
    result, latest = None, dict[int, Tensor]()  # For each column, its last tile before blending.
    for i, (top, height) in enumerate(zip(tops, heights)):
        rows = z[..., top // ratio : (top + height) // ratio, :]
        for j, (left, width) in enumerate(zip(lefts, widths)):
            tile = vae.decoder(
                vae.post_quant_conv(rows[..., left // ratio : (left + width) // ratio])
            )
            blended = vae._blend(latest[j], tile, above[i - 1], dim=-2) if i else tile
            blended = vae._blend(latest[j - 1], blended, beside[j - 1], dim=-1) if j else blended
            latest[j] = tile
            if result is None:
                result = tile.new_empty(*tile.shape[:-2], *size)
            # Later tiles overwrite the margins that stock crops.
            result[..., top : top + height, left : left + width] = blended
    assert result is not None
    return result


def decode_clips(vae: Any, z: Maps) -> Tensor | Declined:
    tokens, dropped, ratio = (
        vae.tokens_chunk_size,
        vae.config.token_drop,
        vae.temporal_compression_ratio,
    )
    given = z.shape[2]
    added = -(given + dropped) % tokens
    clips = (given + dropped + added) // tokens - 1
    if not (0 < dropped < tokens and clips > 1 and z.dim() == 5 and _is_regular(vae)):
        return NOTHING_TO_SAVE
    if added:
        z = torch.cat([z, z[:, :, -1:].repeat(1, 1, added, 1, 1)], 2)
    skipped, frames = vae.frame_pre_padding, tokens * ratio - vae.frame_pre_padding
    video = None
    for place in range(clips):
        clip = vae._decode_clip(z[:, :, place * tokens : (place + 1) * tokens + vae.token_overlap])
        head, tail = clip[:, :, skipped : tokens * ratio], clip[:, :, tokens * ratio + skipped :]
        start, shared = place * frames, tail.shape[2]
        if video is None:
            video = clip.new_empty(*clip.shape[:2], clips * frames + shared, *clip.shape[3:])
        else:  # The last clip has left its tail where this one starts.
            overlap = video[:, :, start : start + shared]
            overlap.copy_(vae._blend(overlap, head[:, :, :shared], vae.frame_overlap, dim=-3))
            start, head = start + shared, head[:, :, shared:]
        video[:, :, start : (place + 1) * frames] = head
        video[:, :, (place + 1) * frames :][:, :, :shared] = tail
        del clip, head, tail
    assert video is not None
    first = vae.config.clip_length % ratio or ratio  # The frames of a clip's first token.
    excess = sum(ratio if token % tokens else first for token in range(given, given + added))
    return video[:, :, :-excess] if added else video
