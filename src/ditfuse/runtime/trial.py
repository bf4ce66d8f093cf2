"""Makes a stand-in for a call: one of modest size, on made-up data, that runs the same kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.runtime.call import Call, Plan, tensors_of, with_tensors
from ditfuse.runtime.launch import VECTOR_BYTES, Launch, variant

ELEMENTS = 2**21
ROUNDS = 6
"""Another order of a sum of squares changes only about one in a million bf16 results."""

_PERIOD = 16  # A kernel is specialised on sizes and strides only by their remainders.
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INDICES = (torch.int8, torch.int16, torch.int32, torch.int64)


class Trial(NamedTuple):
    call: Call
    outs: list[Tensor]
    launch: Launch


def elements(outs: Sequence[Tensor]) -> int:
    return max(out.numel() for out in outs)


def _stand_in(tensor: Tensor, sizes: dict[int, int]) -> Tensor:
    """An empty tensor with other `sizes`, that a kernel cannot tell from `tensor`.

    It has the same order of axes, the same broadcast and dense axes, and the same alignment.
    """
    shape = [sizes.get(size, size) for size in tensor.shape]
    strides, old_extent, extent = list(tensor.stride()), 1, 1
    for axis in sorted(range(tensor.dim()), key=tensor.stride().__getitem__):
        if strides[axis] and shape[axis] > 1:
            gap = strides[axis] - old_extent
            old_extent = strides[axis] * tensor.shape[axis]
            strides[axis] = extent + (gap and (gap % _PERIOD or _PERIOD))
            extent = strides[axis] * shape[axis]
    offset = tensor.data_ptr() % VECTOR_BYTES // tensor.element_size()
    memory = torch.empty(offset + extent, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(shape, strides, offset)


def _resizings(call: Call, outs: Sequence[Tensor]) -> Iterator[dict[int, int]]:
    """Ways to bring the call to about ELEMENTS, each by changing all axes of one size."""
    shape = max(outs, key=Tensor.numel).shape
    shapes = [tensor.shape for tensor in (*tensors_of(call), *outs) if tensor is not None]
    for size in dict.fromkeys([*sorted(shape[:-1], reverse=True), *shape[-1:]]):
        wanted = int(size * (ELEMENTS / shape.numel()) ** (1 / shape.count(size)))
        sizes = {size: max(wanted - wanted % _PERIOD, _PERIOD) + size % _PERIOD}
        largest = max(math.prod(sizes.get(n, n) for n in other) for other in shapes)
        if size > 1 and largest <= max(4 * ELEMENTS, shape.numel()):
            yield sizes


def _attempt(call: Call, outs: Sequence[Tensor], sizes: dict[int, int]) -> Trial | None:
    call = with_tensors(call, lambda tensor: _stand_in(tensor, sizes))
    outs = [_stand_in(out, sizes) for out in outs]
    try:
        fits = [tuple(result.shape) for result in call.check()] == [out.shape for out in outs]
    except (ValueError, RuntimeError):  # The size that changed was tied to an option.
        return None
    plan = call.plan(outs) if fits else None
    return Trial(call, outs, plan.launch) if isinstance(plan, Plan) and plan.launch else None


def stand_in(call: Call, outs: Sequence[Tensor], launch: Launch) -> Trial:
    """A trial of `launch`'s very kernel. It keeps the call's sizes if all others change that."""
    for sizes in _resizings(call, outs):
        trial = _attempt(call, outs, sizes)
        if trial and variant(trial.launch) == variant(launch):
            return trial
    twins = with_tensors(call, _twin), [_twin(out) for out in outs]
    return Trial(*twins, launch)


def _twin(tensor: Tensor) -> Tensor:
    """An empty tensor with the very strides and alignment of `tensor`."""
    offset = tensor.data_ptr() % VECTOR_BYTES // tensor.element_size()
    span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride())) + 1
    memory = torch.empty(offset + span, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


# The data takes few kinds of operator, because a GPU loads code for each at its first use.
Noise = Callable[[Sequence[int]], Tensor]


def _cube(x: Tensor) -> Tensor:
    return x * x * x


def _varied(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """Rows of many scales and offsets, with outliers."""
    rows = (*shape[:-1], 1) if shape else ()
    return (_cube(noise(shape)) + _cube(noise(rows))) * (3 * noise(rows))


def _balanced(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """Rows that sum to zero. Their zeros show the whole error of a mean, and so its order."""
    half = _cube(noise(shape)) * (noise(shape) > 0).float()
    return half - half.flip(-1) if shape else half


def _cancelling(noise: Noise, shape: Sequence[int], first: bool) -> Tensor:
    """Values near ±1 and ±2. Their sums often cancel, which shows a product that is not rounded."""
    near = 2 * (noise(shape) > 0).float() - 1
    return (near if first else near * (1 + (noise(shape) > 0).float())) + noise(shape) * 2**-6


def _memory(tensor: Tensor) -> Tensor:
    """All of the elements that a stand-in lies within."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def fillings(trial: Trial, elementwise: bool) -> Iterator[None]:
    """Fills the trial's inputs with each kind of data in turn, and spoils its outputs.

    An `elementwise` kernel gets every bit pattern too. The global random state is left alone.
    """
    inputs = [tensor for tensor in tensors_of(trial.call) if tensor is not None]
    device = inputs[0].device
    generator = torch.Generator(device).manual_seed(0)

    def noise(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    def fill(tensor: Tensor, values: Callable[[Noise, Sequence[int], bool], Tensor]) -> None:
        if tensor.dtype in _FLOATS:
            own = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())]
            tensor.as_strided(own, tensor.stride()).copy_(values(noise, own, tensor is inputs[0]))
        else:  # Zeros and ones make a valid index, and as bytes a valid value of any other dtype.
            memory = _memory(tensor)
            memory = memory if tensor.dtype in _INDICES else memory.view(torch.uint8)
            memory.random_(2, generator=generator)

    for values in (_cancelling, _balanced, *[_varied] * (1 if elementwise else ROUNDS)):
        for tensor in inputs:
            fill(tensor, values)
        for out in trial.outs:
            _memory(out).view(torch.uint8).fill_(0x5A)
        yield
    if elementwise and inputs[0].dtype in _FLOATS:
        _memory(inputs[0]).view(torch.uint8).random_(generator=generator)
        yield
