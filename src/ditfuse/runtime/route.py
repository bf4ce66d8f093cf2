"""How the calls of one signature run: what shapes, strides and dtypes decide, decided once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime import choice, guards, overlap, selfcheck
from ditfuse.runtime.backlog import COMPILING
from ditfuse.runtime.call import Call, Outs, tensors_of
from ditfuse.runtime.errors import LoadError
from ditfuse.runtime.experiment import Postponed
from ditfuse.runtime.step import current_step
from ditfuse.runtime.tally import Tally
from ditfuse.runtime.validation import check_everything, check_memory, check_writable

_MOST_PLACEMENTS = 64
_MOST_ADDRESSES = 256


class Route:
    """A call takes the first of these that is set: `launch`, `in_parts`, or else the reference.

    `reason` says why PyTorch has to do some or all of the work, and is empty if it does none.
    """

    def __init__(self, call: Call, outs: Outs, mode: str, exact: bool) -> None:
        self._type = type(call)
        self.results = check_everything(call, outs)
        device, slots = call[0].device, (*tensors_of(call), *outs)
        tensors = [tensor for tensor in slots if tensor is not None]
        self.present = guards.picker([place for place, own in enumerate(slots) if own is not None])
        self.matches = guards.matcher(tensors)
        self.gpu = device.index if device.type == "cuda" else None
        self.differentiable = any(tensor.requires_grad for tensor in tensors)
        self.derivative: Any = None
        """How its calls take part in autograd, once one has needed to."""
        self.allocators = [guards.allocator(result, device) for result in self.results]
        self.inputs = len(tensors) - sum(out is not None for out in outs)
        self.writes_only_outs = all(out is not None for out in outs)

        # For each given output and each tensor before it, the address gaps at which they can meet.
        spans = [overlap.span(tensor) for tensor in tensors if not tensor.is_meta]
        self.neighbours = [
            (i, j, -spans[j], spans[i]) for i in range(self.inputs, len(spans)) for j in range(i)
        ]
        self._safe_placements: set[tuple[int | None, ...]] = set()
        self._safe_addresses: set[tuple[int, ...]] = set()
        self._inference_outs = any(out is not None and out.is_inference() for out in outs)

        self.launch: Callable[[Sequence[int]], None] | None = None
        self.in_parts: Callable[[Any, Outs], list[Tensor]] | None = None
        self.lasts = True
        """Whether it holds for the next such call too."""
        with torch.cuda.device(-1 if self.gpu is None else self.gpu):
            try:
                self.reason = choice.obstacle(device, mode) or self._choose(call, outs, mode, exact)
            except Postponed as cause:
                self.reason, self.lasts = str(cause), False

    def _choose(self, call: Call, outs: Outs, mode: str, exact: bool) -> str:
        device = call[0].device
        results = [make() if out is None else out for make, out in zip(self.allocators, outs)]
        if all(result.numel() == 0 for result in results):
            self.launch = lambda addresses: None
            return ""
        plan = call.plan(results)
        if isinstance(plan, str):
            return plan
        self.in_parts = plan.in_parts
        if plan.launch is None:
            return next((doubt for doubt in plan.doubts if isinstance(doubt, str)), "")
        if exact and (backlog := current_step().backlog) and backlog.postpones(call, results, plan):
            raise Postponed(COMPILING)
        try:
            if exact and (failure := selfcheck.failure(call, results, plan)):
                return failure
            self.launch = choice.bind(plan.launch, device)
        except LoadError as error:
            if mode == "triton":
                raise
            return error.warn_once()
        return ""

    def run(self, addresses: list[int], tally: Tally | None) -> list[Tensor]:
        """Launches with new results, given the inputs' addresses."""
        results = [allocate() for allocate in self.allocators]
        self.launch([*addresses, *map(Tensor.data_ptr, results)])  # type: ignore[misc]
        if tally is not None:
            tally.fused += 1
        return results

    def check_addresses(self, fields: tuple[object, ...], outs: Outs, addresses: list[int]) -> None:
        """Raises if an output overlaps another tensor. Each placement is examined only once."""
        if self._inference_outs:
            check_writable(outs)
        placement = tuple(addresses)  # A model's buffers come back to the same addresses each step.
        if placement in self._safe_addresses:
            return
        gaps = [
            gap if low < (gap := addresses[j] - addresses[i]) < high else None
            for i, j, low, high in self.neighbours
        ]
        if tuple(gaps) not in self._safe_placements:
            check_memory(self._type(*fields), outs, self.results)
            if len(self._safe_placements) >= _MOST_PLACEMENTS:
                self._safe_placements.clear()
            self._safe_placements.add(tuple(gaps))
        if len(self._safe_addresses) >= _MOST_ADDRESSES:
            self._safe_addresses.clear()
        self._safe_addresses.add(placement)
