"""How the calls of one signature run: what shapes, strides and dtypes decide, decided once."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime import choice, overlap, selfcheck
from ditfuse.runtime.call import Call, Result
from ditfuse.runtime.validation import check_call, check_memory

Outs = Sequence[Tensor | None]

_MOST_PLACEMENTS = 64
# What compiled graphs use to check their inputs and allocate: several times faster than Python.
_guards: Any = torch._C._dynamo.guards


class Route:
    """It can `launch` a kernel, or has a `reason` to run `in_parts` or else the reference."""

    def __init__(self, call: Call, outs: Outs, mode: str, exact: bool) -> None:
        self._type = type(call)
        self._results = check_call(call, outs)
        first, tensors = call[0], [t for t in (*call, *outs) if isinstance(t, Tensor)]
        self.matches = _matcher((*call[: len(call.labels())], *outs))
        self.gpu = first.device.index if first.is_cuda else None
        self.differentiable = any(tensor.requires_grad for tensor in tensors)
        self.allocators = [_allocator(result, first.device) for result in self._results]
        self.inputs = sum(isinstance(field, Tensor) for field in call)

        # For each given output and each tensor before it, the address gaps at which they can meet.
        spans = [overlap.span(tensor) for tensor in tensors if not tensor.is_meta]
        self.neighbours = [
            (i, j, -spans[j], spans[i]) for i in range(self.inputs, len(spans)) for j in range(i)
        ]
        self._safe_placements: set[tuple[int | None, ...]] = set()
        if self.neighbours:
            check_memory(call, outs, self._results)

        self.launch: Callable[[Sequence[int]], None] | None = None
        self.in_parts: Callable[[Call, Sequence[Tensor]], None] | None = None
        with torch.cuda.device(-1 if self.gpu is None else self.gpu):
            self.reason = choice.obstacle(first.device, mode) or self._choose(call, outs, exact)

    def outputs(self, outs: Outs) -> list[Tensor]:
        return [allocate() if out is None else out for allocate, out in zip(self.allocators, outs)]

    def _choose(self, call: Call, outs: Outs, exact: bool) -> str:
        device, results = call[0].device, self.outputs(outs)
        if all(result.numel() == 0 for result in results):
            self.launch = lambda addresses: None
            return ""
        plan = call.plan(results)
        if isinstance(plan, str):
            return plan
        failure = selfcheck.first_failure(plan.doubts, device) if exact or not plan.launch else None
        if plan.launch and not failure:
            self.launch = choice.bind(plan.launch, device)
        self.in_parts = plan.in_parts
        return failure or ""

    def check_addresses(self, fields: tuple[object, ...], outs: Outs, addresses: list[int]) -> None:
        """Raises if an output overlaps another tensor. Each placement is examined only once."""
        gaps = [
            gap if low < (gap := addresses[j] - addresses[i]) < high else None
            for i, j, low, high in self.neighbours
        ]
        if tuple(gaps) not in self._safe_placements:
            check_memory(self._type(*fields), outs, self._results)
            if len(self._safe_placements) >= _MOST_PLACEMENTS:
                self._safe_placements.clear()
            self._safe_placements.add(tuple(gaps))


def _matcher(slots: Outs) -> Callable[[Outs], bool]:
    """Says whether other slots hold tensors like these in the same places.

    That covers type, dispatch keys, dtype, device, requires_grad, shape and strides.
    """
    places = [place for place, tensor in enumerate(slots) if tensor is not None]
    take = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
    guard = functools.partial(
        _guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    if len(set(map(id, take(slots)))) == len(places):
        check_all = guard(*take(slots)).check
        return lambda others: check_all(*take(others))
    guards = [guard(tensor) for tensor in take(slots)]  # One guard would reject a repeated tensor.
    return lambda others: all(map(_guards.TensorGuards.check, guards, take(others)))


def _allocator(result: Result, device: torch.device) -> Callable[[], Tensor]:
    """Makes a contiguous result. On a GPU, that must be the current device."""
    shape = tuple(result.shape)
    if device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=result.dtype, device=device)
    strides = torch.empty(shape, device="meta").stride()
    return functools.partial(_guards._empty_strided_cuda, shape, strides, result.dtype)
