"""Makes a stand-in for a call: one of modest size, on made-up data, that runs the same kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.runtime.buffers import aligned_like, twin
from ditfuse.runtime.call import (
    INDEX_DTYPES,
    KERNEL_DTYPES,
    Call,
    Plan,
    Shape,
    tensors_of,
    with_tensors,
)
from ditfuse.runtime.evidence import Noise
from ditfuse.runtime.launch import Launch, Launches, variant

ELEMENTS = 2**21
ROUNDS = 6
"""Another order of a sum of squares changes only about one in a million bf16 results."""

_PERIOD = 16  # A kernel is specialised on sizes and strides only by their remainders.


class Trial(NamedTuple):
    call: Call
    outs: list[Tensor]
    launch: Launch | Launches


def elements(outs: Sequence[Tensor]) -> int:
    return max(out.numel() for out in outs)


def _resized(tensor: Tensor, shape: Shape) -> Tensor:
    """An empty tensor of another shape, that a kernel cannot tell from `tensor`.

    It has the same order of axes, the same broadcast and dense axes, and the same alignment.
    """
    strides, old_extent, extent = list(tensor.stride()), 1, 1
    for axis in sorted(range(tensor.dim()), key=tensor.stride().__getitem__):
        if strides[axis] and shape[axis] > 1:
            gap = strides[axis] - old_extent
            old_extent = strides[axis] * tensor.shape[axis]
            strides[axis] = extent + (gap and (gap % _PERIOD or _PERIOD))
            extent = strides[axis] * shape[axis]
    return aligned_like(tensor, shape, strides)


def congruent(size: int, wanted: float) -> int:
    """A size near `wanted` for which a kernel is compiled as it is for `size`."""
    return max(int(wanted) // _PERIOD, 1) * _PERIOD + size % _PERIOD


def _resizings(call: Call, shape: torch.Size) -> Iterator[Sequence[Shape | None]]:
    """Ways to bring a result of `shape` to about ELEMENTS, each by changing the axes of a size."""
    shapes = [None if tensor is None else tensor.shape for tensor in tensors_of(call)]
    sizes = dict.fromkeys([*sorted(shape[:-1], reverse=True), *shape[-1:]])
    for size in sorted(sizes, key=lambda size: size == 1):  # Those axes may be broadcast ones.
        new = congruent(size, size * (ELEMENTS / shape.numel()) ** (1 / shape.count(size)))
        *resized, result = (s and [new if n == size else n for n in s] for s in (*shapes, shape))
        largest = max(math.prod(other or ()) for other in (*resized, result))
        if largest <= max(4 * ELEMENTS, shape.numel()):
            yield resized


def _attempt(call: Call, outs: Sequence[Tensor], shapes: Sequence[Shape | None]) -> Trial | None:
    remaining = (shape for shape in shapes if shape is not None)
    call = with_tensors(call, lambda tensor: _resized(tensor, next(remaining)))
    try:
        outs = [_resized(out, result.shape) for out, result in zip(outs, call.check())]
        plan = call.plan(outs)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError):  # The size that changed was tied to an option or a weight.
        return None
    return Trial(call, outs, plan.launch) if isinstance(plan, Plan) and plan.launch else None


def stand_in(call: Call, outs: Sequence[Tensor], plan: Plan) -> Trial:
    """A trial of the plan's very kernel. It keeps the call's sizes if all others change that."""
    assert plan.launch is not None
    if plan.resizings:
        resizings = plan.resizings(call, ELEMENTS)
    else:
        resizings = _resizings(call, max(outs, key=Tensor.numel).shape)
    for shapes in resizings:
        trial = _attempt(call, outs, shapes)
        if trial and variant(trial.launch) == variant(plan.launch):
            return trial
    return Trial(with_tensors(call, twin), [twin(out) for out in outs], plan.launch)


def _varied(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """Rows of many scales and offsets, with outliers."""
    rows = (*shape[:-1], 1) if shape else ()
    return (noise.spread(shape) + noise.spread(rows)) * (3 * noise(rows))


def _tied(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """fp32 values halfway between two of a narrower format, and 0 or ±1 to carry them along.

    Sums of 16-bit values often lie on a tie anyway.
    """
    x = noise(shape)
    return noise.on_ties(x) if first else (x > 1).float() - (x < -1).float()


def _balanced(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """Rows that sum to zero. Their zeros show the whole error of a mean, and so its order."""
    half = noise.spread(shape) * (noise(shape) > 0).float()
    return half - half.flip(-1) if shape else half


def _cancelling(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """Values near ±1 and ±2. Their sums often cancel, which shows a product that is not rounded."""
    near = 2 * (noise(shape) > 0).float() - 1
    return (near if first else near * (1 + (noise(shape) > 0).float())) + noise(shape) * 2**-6


def _memory(tensor: Tensor) -> Tensor:
    """All of the elements that a stand-in lies within."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def fillings(trial: Trial, elementwise: bool, rounds: int) -> Iterator[None]:
    """Fills the trial's inputs with each kind of data in turn, and spoils its outputs.

    An `elementwise` kernel gets every bit pattern too.
    """
    inputs = [tensor for tensor in tensors_of(trial.call) if tensor is not None]
    noise, choices = Noise(inputs[0].device), min(getattr(trial.call, "choices", 2), 2)

    def fill(tensor: Tensor, values: Callable[[Noise, Sequence[int], bool], Tensor]) -> None:
        if tensor.dtype in KERNEL_DTYPES:
            own = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())]
            tensor.as_strided(own, tensor.stride()).copy_(values(noise, own, tensor is inputs[0]))
        elif tensor.dtype in INDEX_DTYPES:
            _memory(tensor).random_(max(choices, 1), generator=noise.generator)
        else:  # As bytes, zeros and ones make a valid value of any other dtype.
            _memory(tensor).view(torch.uint8).random_(2, generator=noise.generator)

    kinds = [_cancelling, _balanced, *[_varied] * (1 if elementwise else ROUNDS)]
    kinds += [_tied] * any(tensor.dtype == torch.float32 for tensor in inputs)
    for _ in range(rounds):
        for values in kinds:
            for tensor in inputs:
                fill(tensor, values)
            for out in trial.outs:
                _memory(out).view(torch.uint8).fill_(0x5A)
            yield
        if elementwise and inputs[0].dtype in (*KERNEL_DTYPES, torch.uint8):
            _memory(inputs[0]).view(torch.uint8).random_(generator=noise.generator)
            yield
