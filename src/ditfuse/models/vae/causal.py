"""The causal convolutions of Wan's VAE, which take a video in chunks and remember two frames.

The remembered frames stay in stock's list, as stock's tensors. Only a list that no other code can
see holds channels-last maps in their place.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ditfuse.models.vae import layers, layouts
from ditfuse.models.vae.layers import UNKNOWN_PARAMETERS, through
from ditfuse.models.vae.maps import Map
from ditfuse.patching.borrowing import borrowed
from ditfuse.patching.recipe import Declined
from ditfuse.patching.skipping import may_skip, runs_unknown_code
from ditfuse.runtime.memo import noted, noting

REMEMBERED = 2
SILENCE = "Rep"
"""What stock's upsampler remembers of the first chunk."""

Cache = list[Any] | None
CAUSAL_CLASSES: set[type] = set()


class LastChunk(list[Any]):
    """A cache that no chunk follows, so each convolution drops its frames once it has used them."""

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, None)


@contextlib.contextmanager
def own_cache(vae: Any, coder: nn.Module) -> Iterator[bool]:
    """For stock's loop over chunks. It gives whether only stock's blocks are handed the cache."""
    blocks = (module for module in coder.modules() if module._modules)
    try:
        with noting(own_cache, unseen := not any(map(runs_unknown_code, blocks))):
            yield unseen
    finally:
        vae.clear_cache()


def _remembered(frames: Tensor | Map | None) -> Map | None:
    return Map(frames) if isinstance(frames, Tensor) else frames


def _padded(x: Tensor, history: Tensor | None, padding: tuple[int, ...]) -> Tensor:
    if history is None:
        return F.pad(x, padding)
    return F.pad(torch.cat([history, x], 2), (*padding[:4], padding[4] - history.shape[2], 0))


def _last_frames(x: Tensor, history: Tensor | None, after_silence: bool) -> Tensor:
    frames = x[:, :, -REMEMBERED:].clone()
    if frames.shape[2] < REMEMBERED and after_silence:
        return torch.cat([torch.zeros_like(frames), frames], 2)
    if frames.shape[2] < REMEMBERED and history is not None:
        return torch.cat([history[:, :, -1].unsqueeze(2).to(x.device), frames], 2)
    return frames


def _fits(conv: Any, x: Map, history: Map | None) -> bool:
    if not (
        len(x.shape) == 5 and layers.fits(conv, x) and layers.can_pad(conv._padding, "constant")
    ):
        return False
    if conv.weight.dim() == 4:  # Qwen-Image 2.1's takes a single frame.
        return history is None and x.shape[2] == 1
    if history is None:
        return conv._padding[5] == 0
    frames = history.shape[2] if history.suits_kernels else 0
    due = ((*x.shape[:2], frames, *x.shape[3:]), x.dtype, x.device)
    alike = (history.shape, history.dtype, history.device) == due
    return alike and 0 < frames <= conv._padding[4] and conv._padding[5] == 0


def _padded_frame(x: Tensor, padding: tuple[int, ...]) -> Tensor:
    return F.pad(x.squeeze(2), padding).unsqueeze(2)


def _pad(conv: Any, x: Map, history: Map | None) -> None:
    padding = tuple(conv._padding)
    x.pad(padding, "constant", history.settle() if history else None)
    if conv.weight.dim() == 4:
        x.follow(_padded_frame, padding)
    else:
        x.follow(_padded, history and history.layout, padding)


def _convolve(conv: Any, x: Map) -> None:
    if conv.weight.dim() == 4:
        x.view(torch.squeeze, 2)
        layers.convolve(conv, x)
        x.view(torch.unsqueeze, 2)
    else:
        layers.convolve(conv, x)


def convolution(conv: Any, x: Map, cache_x: Tensor | None = None) -> Declined | None:
    history = _remembered(cache_x)
    if not _fits(conv, x, history):
        return UNKNOWN_PARAMETERS
    _pad(conv, x, history)
    _convolve(conv, x)
    return None


def cached(conv: Any, x: Map, cache: Cache, counter: list[int]) -> None:
    """A convolution after the frames that it remembers, which it then replaces with x's last."""
    if cache is None:
        through(conv, x)
        return
    place, conv = counter[0], borrowed(conv, x.device)
    after_silence = isinstance(cache[place], str)
    history = None if after_silence else _remembered(cache[place])
    known = x.suits_kernels and may_skip(conv, conv.__class__) and conv.__class__ in CAUSAL_CLASSES
    # The frames to remember must be the last ones of the padded input.
    paddings = [(REMEMBERED,)] if after_silence else [(REMEMBERED,), ()]
    if known and _fits(conv, x, history) and conv._padding[4:5] in paddings:
        layout = layouts.after(
            _last_frames, x.device, x.layout, history and history.layout, after_silence
        )
        _pad(conv, x, history)
        cache[place] = history = None
        if type(cache) is not LastChunk:
            tail = Map(x.settle_with_tail(layout.shape[2]), layout)
            cache[place] = tail if noted(own_cache) else tail.tensor()
        _convolve(conv, x)
    else:
        y, earlier = x.tensor(), history.tensor() if history else None
        frames = _last_frames(y, earlier, after_silence)
        x.reset(conv(y) if after_silence else conv(y, earlier))
        cache[place] = frames
    counter[0] += 1
