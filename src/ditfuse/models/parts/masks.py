"""A mask over both queries and keys, written once in the form that attention reads.

Stock makes the square of booleans in slow passes, and PyTorch then turns those into numbers.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from ditfuse.patching import autocast
from ditfuse.runtime import settings
from ditfuse.runtime.evidence import Noise, same_bits
from ditfuse.runtime.experiment import Postponed, experiment
from ditfuse.runtime.step import may_need_gradients

FEWEST_TOKENS = 2048
"""A smaller square takes the GPU less time than this takes the host."""
_SCORES = (-math.inf, -65504.0)  # PyTorch's choice has varied with its release and backend.
_ROW_ALIGNMENT = 16


def _booleans(present: Tensor) -> Tensor:
    keys = present.view(len(present), 1, 1, -1)
    return keys & keys.mT


def _numbers(present: Tensor, score: float, dtype: torch.dtype) -> Tensor:
    """Each query takes one of two rows: its sample's, or one that hides all keys."""
    batch, tokens = present.shape
    hidden = F.pad(~present, (0, -tokens % _ROW_ALIGNMENT, 0, 1), value=True)
    table = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, score)
    own = torch.arange(batch, device=present.device)[:, None]
    return F.embedding(torch.where(present, own, batch), table)[:, None, :, :tokens]


@experiment(settings.everything)
def hiding_score(device: torch.device, shape: torch.Size, dtype: torch.dtype) -> float:
    """That with which numbers give the booleans' bits, or 0. Hidden queries tell them apart."""
    noise = Noise(device)
    q, k, v = (noise(shape).to(dtype).transpose(1, 2) for _ in range(3))
    attend = functools.partial(F.scaled_dot_product_attention, q, k, v)
    present = torch.arange(shape[1], device=device).expand(shape[:2]) % 5 != 3
    due = attend(_booleans(present))
    return next((s for s in _SCORES if same_bits(attend(_numbers(present, s, dtype)), due)), 0.0)


def backend_of(processor: Any) -> AttentionBackendName:
    return processor._attention_backend or _AttentionBackendRegistry._active_backend


def _is_pytorchs(processor: Any) -> bool:
    is_native = backend_of(processor) == AttentionBackendName.NATIVE
    is_native = is_native and processor._parallel_config is None
    return is_native and F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def square_mask(processor: Any, present: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For `[B, S, H, d]` heads and `[B, S]` booleans."""
    is_usual = not (torch.compiler.is_compiling() or may_need_gradients()) and (
        q.shape[1] >= FEWEST_TOKENS
        and all(x.is_contiguous() and (x.shape, x.dtype) == (q.shape, q.dtype) for x in (q, k, v))
        and autocast.product_dtype(q) in (None, q.dtype)
        and _is_pytorchs(processor)
    )
    try:
        score = hiding_score(q.device, q.shape, q.dtype) if is_usual else 0.0
    except Postponed:
        score = 0.0
    return _numbers(present, score, q.dtype) if score else _booleans(present)
