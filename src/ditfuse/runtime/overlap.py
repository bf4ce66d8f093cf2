"""Whether strided tensors share memory. Slices that interleave without touching do not."""

import math
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

_EFFORT = 10_000  # Search steps after which an unsettled case counts as overlapping.


def has_storage(tensor: Tensor) -> bool:
    """False for tensor subclasses, and for the wrappers of tracers and `torch.func`."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not torch._C._has_storage(tensor):
        return False
    return not torch._is_functional_tensor(tensor)


def has_memory(tensor: Tensor) -> bool:
    return has_storage(tensor) and tensor.data_ptr() != 0 and not tensor.is_meta


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are what its memory holds."""
    if not has_storage(tensor) or tensor.is_quantized:
        return False
    in_memory = tensor.data_ptr() != 0 or tensor.is_meta or tensor.numel() == 0
    return in_memory and not (tensor.is_neg() or tensor.is_conj())


def span(tensor: Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    return sum(stride * most for stride, most in _byte_steps(tensor)) + 1


def _byte_steps(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride, largest index) of each axis, an element's own bytes being one more axis."""
    size = tensor.element_size()
    return [(s * size, n - 1) for n, s in zip(tensor.shape, tensor.stride())] + [(1, size - 1)]


def _falls_between(target: int, steps: list[tuple[int, int]]) -> bool:
    """Whether the larger strides leave a remainder that the smaller ones cannot make up."""
    period, smaller = 0, sum(stride * most for stride, most in steps)
    for stride, most in steps:
        period, smaller = math.gcd(period, stride), smaller - stride * most
        if target % period > smaller:
            return True
    return False


def _reachable(target: int, steps: Iterable[tuple[int, int]]) -> bool:
    """Whether `target` is a sum of strides, each taken between zero and its most times."""
    limits: Counter[int] = Counter()
    for stride, most in steps:
        if stride and most:
            limits[stride] += most
    pending = [(target, sorted(limits.items(), reverse=True))]
    effort = 0
    while pending:
        rest, remaining = pending.pop()
        if rest == 0:
            return True
        if remaining and not _falls_between(rest, remaining):
            (stride, most), *smaller = remaining
            beyond_smaller = rest - sum(s * m for s, m in smaller)
            counts = range(max(-(-beyond_smaller // stride), 0), min(rest // stride, most) + 1)
            effort += len(counts)
            if effort > _EFFORT:
                return True
            pending += [(rest - count * stride, smaller) for count in counts]
    return False


def overlap(a: Tensor, b: Tensor) -> bool:
    if a.numel() == 0 or b.numel() == 0:
        return False
    # Counting b's bytes back from its last one makes every term positive.
    return _reachable(b.data_ptr() + span(b) - 1 - a.data_ptr(), _byte_steps(a) + _byte_steps(b))


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return False
    steps = sorted((s, n - 1) for n, s in zip(tensor.shape, tensor.stride()) if n > 1)
    for axis, (stride, most) in enumerate(steps):
        # Can one or more steps along this axis be undone along the axes of smaller stride?
        smaller = steps[:axis]
        target = sum(s * m for s, m in smaller) - stride
        if stride == 0 or _reachable(
            target, [(stride, most - 1), *((s, 2 * m) for s, m in smaller)]
        ):
            return True
    return False


def same_elements(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape) == (b.data_ptr(), b.dtype, b.shape) and all(
        size == 1 or s == t for size, s, t in zip(a.shape, a.stride(), b.stride())
    )
