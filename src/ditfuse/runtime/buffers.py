"""New tensors that no kernel can tell from a given one: strides and alignment pick kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.runtime.launch import VECTOR_BYTES


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides))


def aligned_like(like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """An empty tensor with the dtype and alignment of `like`."""
    offset = like.data_ptr() % VECTOR_BYTES // like.element_size()
    memory = torch.empty(offset + _span(shape, strides), dtype=like.dtype, device=like.device)
    return memory.as_strided(shape, strides, offset)


def twin(tensor: Tensor) -> Tensor:
    return aligned_like(tensor, tensor.shape, tensor.stride())


def fill(target: Tensor, source: Tensor) -> Tensor:
    """Copies into a twin. `copy_` would refuse one whose elements overlap, as expanded ones do."""
    if source.is_contiguous():
        return target.copy_(source)
    line = (_span(source.shape, source.stride()),), (1,)
    target.as_strided(*line).copy_(source.as_strided(*line))
    return target


def copy_of(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not (tensor.data_ptr() % VECTOR_BYTES or tensor.requires_grad):
        return tensor.clone()
    return fill(twin(tensor), tensor.detach())
