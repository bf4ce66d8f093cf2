"""Gives MiniMax-H3's decoder two tiles in each call, since a slow host cannot keep up with one.

A library picks its kernel by the number of rows, which may change the bits. So the decoder first
does two tiles of noise both ways.
"""

from collections.abc import Hashable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import activations, attention
from torch import Tensor, nn
from torch.compiler import is_compiling

from ditfuse.models.parts.masks import backend_of
from ditfuse.models.parts.rows import BY_TOKEN
from ditfuse.patching import autocast
from ditfuse.patching.record import direct, is_direct
from ditfuse.runtime import settings
from ditfuse.runtime.evidence import Noise, agree
from ditfuse.runtime.experiment import Postponed, experiment
from ditfuse.runtime.launch import VECTOR_BYTES
from ditfuse.runtime.step import current_step

_PLAIN = BY_TOKEN | {nn.RMSNorm, nn.SiLU, attention.FeedForward, activations.SwiGLU}


def _together(decoder: nn.Module, latents: Sequence[Tensor]) -> Sequence[Tensor]:
    return decoder(torch.cat([*latents])).chunk(2)


@experiment(settings.everything)
def _pairs_agree(
    device: torch.device,
    shape: torch.Size,
    dtype: torch.dtype,
    cast: torch.dtype | None,
    make: Hashable,
    *,
    decoder: Any,
) -> bool:
    if not all(own.scale1.any() and own.scale2.any() for own in decoder.transformer_blocks):
        raise Postponed("a block has no effect yet, and so would hide any difference")
    noise = Noise(device)
    latents = [noise(shape).to(dtype) for _ in range(2)]
    with torch.autocast(device.type, cast, cast is not None):
        tiles = [*map(decoder, latents)]
        is_finite = all(own.isfinite().all() for own in tiles)
        return is_finite and agree(_together(decoder, latents), tiles)


def _make_of(decoder: Any) -> Hashable | None:
    """All of it that picks kernels, or None if other code could tell how it is called."""
    if type(F.scaled_dot_product_attention) is not BuiltinFunctionType:
        return None
    modules, weights = [*decoder.modules()], [*decoder.parameters()]
    others = {*map(type, modules)} - _PLAIN
    if (
        any(kind.__module__ != type(decoder).__module__ for kind in others)
        or any(type(own) is not nn.Parameter for own in weights)
        or any(own.training for own in modules)
        or not is_direct(direct(decoder))
    ):
        return None
    attentions = (own for own in modules if "processor" in vars(own))
    return (
        *((own.heads, backend_of(own.processor)) for own in attentions),
        *((w.dtype, w.shape, w.stride(), w.data_ptr() % VECTOR_BYTES) for w in weights),
    )


def may_pair(decoder: nn.Module, latent: Tensor) -> bool:
    """For tiles that reach it like that one. A replayed decoder does not wait for the host."""
    if is_compiling() or current_step().graphs or not latent.is_contiguous():
        return False
    question = latent.shape, latent.dtype, autocast.product_dtype(latent), _make_of(decoder)
    try:
        return bool(question[-1]) and _pairs_agree(latent.device, *question, decoder=decoder)
    except Postponed:
        return False


def in_pairs(decoder: nn.Module, latents: Iterator[Tensor]) -> Iterator[Tensor]:
    for first in latents:
        second = next(latents, None)
        yield from [decoder(first)] if second is None else _together(decoder, (first, second))
