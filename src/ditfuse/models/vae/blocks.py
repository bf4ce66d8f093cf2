"""What the VAEs' architectures share."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor

from ditfuse.models.parts import shared  # noqa: F401  It reviews RMSNorm.
from ditfuse.models.vae import layouts
from ditfuse.models.vae.layers import UNKNOWN_PARAMETERS
from ditfuse.models.vae.maps import NORM, Map
from ditfuse.ops.channel import axes
from ditfuse.patching.borrowing import borrowed
from ditfuse.patching.recipe import Declined, note, note_called
from ditfuse.patching.skipping import may_skip
from ditfuse.runtime.launch import VECTOR_BYTES


def position_norm(x: Map, first_step: str = "", **fields: Any) -> Declined | None:
    """A norm over each position's channels, in the order that stock's layout gives it.

    Autocast may widen the input of stock's `first_step`.
    """
    if not (x.layout.is_dense and x.is_aligned(VECTOR_BYTES)):
        return Declined("PyTorch adds up sliced or misaligned memory in another order")
    x.autocast(first_step)
    x.stage(NORM, norm_axes=axes.axes_of(x.layout.strides), **fields)
    return None


def _scaled_by_the_mean(x: Tensor) -> Tensor:
    moved = x.movedim(1, -1)
    return (moved * moved.mean(-1, keepdim=True)).movedim(-1, 1)


def _staged_rms_norm(module: Any, x: Map, weight: Tensor | None, shift: Tensor | None) -> bool:
    parameters = [own for own in (weight, shift) if own is not None]
    dtypes = {own.dtype for own in parameters} or {x.dtype}
    # A weight of the norm's own in fp32 keeps all of it in fp32.
    is_widened = dtypes == {torch.float32} and weight is module.weight
    fits = x.takes(*parameters) and all(own.shape == x.shape[1:2] for own in parameters)
    if not (fits and (is_widened or dtypes == {x.dtype})):
        return False
    x.cast(*dtypes)
    # Stock adds up its squares, which are dense whatever x is.
    order = axes.axes_of(layouts.after(torch.square, x.device, x.layout).strides)
    x.stage(NORM, norm="rsqrt", norm_axes=order, weight=weight, shift=shift, eps=float(module.eps))
    x.follow(_scaled_by_the_mean)
    return True


def through_rms_norm(module: Any, x: Map, modulation: Sequence[Tensor] | None = None) -> None:
    """diffusers' `RMSNorm` over the channels. A `modulation` is a shift and a scale to follow."""
    own = borrowed(module, x.device)
    is_staged = x.suits_kernels and may_skip(own, RMSNorm)
    if is_staged and modulation and own.weight is None:
        shift, scale = modulation
        is_by_channel = scale.numel() == scale.shape[1]  # It is not, for several samples.
        if is_by_channel and _staged_rms_norm(own, x, (1 + scale).flatten(), shift.flatten()):
            return
    if not (
        is_staged and _staged_rms_norm(own, x, own.weight, None if own.weight is None else own.bias)
    ):
        if is_staged:
            note(f"RMSNorm: {UNKNOWN_PARAMETERS.reason}")
        else:
            note_called(module)
        x.reset(module(x.tensor().movedim(1, -1)).movedim(-1, 1))
    if modulation:
        x.reset(x.tensor() * (1 + modulation[1]) + modulation[0])
