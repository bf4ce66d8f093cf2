"""Runs an op's calls. All that depends on shapes, strides and dtypes is worked out once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ditfuse.runtime import choice, overlap, selfcheck
from ditfuse.runtime.call import Call, Result
from ditfuse.runtime.choice import current_backend
from ditfuse.runtime.registration import evaluate, register, tensor_count
from ditfuse.runtime.tally import current_tally, note_fallback
from ditfuse.runtime.validation import check_call, check_memory, check_out, out_label

Outs = Sequence[Tensor | None]

MOST_ROUTES = 256
_MOST_PLACEMENTS = 64
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Operator:
    """One op. Calling it with a `Call` and an output or None for each result gives the results."""

    def __init__(self, name: str, call_type: Any) -> None:
        self.name = name
        self.routes: dict[tuple[object, ...], Route] = {}
        self._tensors = tensor_count(call_type)
        self._registered = register(name, call_type, lambda call: self._eager(call, ()))

    def __call__(self, call: Call, outs: Outs) -> list[Tensor]:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self._traced(call, outs)
        return self._eager(call, outs)

    def _traced(self, call: Call, outs: Outs) -> list[Tensor]:
        results = self._registered(*_protected(call, outs))
        for place, (out, result) in enumerate(zip(outs, results)):
            if out is not None:
                check_out(out_label(place, len(outs)), out, Result(result.shape, result.dtype, ()))
        return [r if out is None else out.copy_(r) for out, r in zip(outs, results)]

    def _eager(self, call: Call, outs: Outs) -> list[Tensor]:
        # The hot path: a key that holds all that the route depends on, and the addresses.
        tally, mode = current_tally.get(), current_backend.get()
        key = [call[self._tensors :], mode, tally is None or tally.exact]
        addresses = []
        differentiable = False
        try:
            for t in (*call[: self._tensors], *outs):
                if t is None:
                    key.append(None)
                elif type(t) in _PLAIN_TYPES and not (t.is_neg() or t.is_conj()):
                    address = t.data_ptr()
                    key.append((t.shape, t.stride(), t.dtype, t.device, address & 15))
                    addresses.append(address)
                    differentiable |= t.requires_grad
                else:
                    raise RuntimeError
        except RuntimeError:  # Also raised for a tensor without memory, as under `vmap`.
            check_call(call, outs)
            return self.fall_back(call, outs, "an operand is not a plain tensor in memory")

        route = self.routes.get(signature := tuple(key))
        if route is None:
            route = Route(call, outs, mode, exact=key[2] and mode == "auto")
            if route.reason != selfcheck.CAPTURING:
                if len(self.routes) >= MOST_ROUTES:
                    self.routes.clear()
                self.routes[signature] = route
        elif route.neighbours:
            route.check_memory(call, outs, addresses)

        if (differentiable and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
            return self.fall_back(call, outs, "gradients are needed")
        if torch._C._is_tracing():
            return self.fall_back(call, outs, "torch.jit.trace cannot see kernels")
        if route.run is None:
            return self.fall_back(call, outs, route.reason)
        results = route.outputs(call[0], outs)
        if route.reason:
            note_fallback(f"{self.name}: {route.reason}")
            route.run(call, results)
            return results
        route.run(addresses[: route.inputs] + [result.data_ptr() for result in results])
        if route.neighbours:  # Autograd must learn that the caller's buffers changed.
            torch._C._increment_version(results)
        if tally is not None:
            tally.fused += 1
        return results

    def fall_back(self, call: Call, outs: Outs, reason: str) -> list[Tensor]:
        if current_backend.get() == "triton":
            raise RuntimeError(f"{self.name} cannot run its kernel: {reason}")
        note_fallback(f"{self.name}: {reason}")
        call = _protected(call, outs)
        results = evaluate(call)
        # A result may be an input passed through, and must not change when an output is written.
        results = [r.clone() if any(r is field for field in call) else r for r in results]
        outs = outs or [None] * len(results)
        return [r.contiguous() if out is None else out.copy_(r) for out, r in zip(outs, results)]


def _protected(call: Call, outs: Outs) -> Call:
    """The call with copies of the inputs that a backward pass needs and an output may overwrite."""
    if not torch.is_grad_enabled() or all(out is None for out in outs):
        return call
    if not any(isinstance(field, Tensor) and field.requires_grad for field in call):
        return call
    return type(call)(*[field.clone() if isinstance(field, Tensor) else field for field in call])


class Route:
    """How calls with one signature run.

    With no `reason`, `run` launches the kernel. With one, it runs the call in parts, or is None if
    the reference takes all of it.
    """

    def __init__(self, call: Call, outs: Outs, mode: str, exact: bool) -> None:
        self.results = check_call(call, outs)
        device = call[0].device
        self.inputs = sum(isinstance(field, Tensor) for field in call)
        spans = [overlap.span(t) for t in (*call, *outs) if isinstance(t, Tensor)]
        # For each given output and each other tensor, the address gaps at which they could meet.
        self.neighbours = [
            (i, j, -spans[j], spans[i])
            for i in range(self.inputs, len(spans))
            for j in range(i)
            if device.type != "meta"
        ]
        self._safe_placements: set[tuple[int | None, ...]] = set()
        if self.neighbours:
            check_memory(call, outs, self.results)
        self._like_first = [
            call[0].is_contiguous() and (call[0].shape, call[0].dtype) == (tuple(r.shape), r.dtype)
            for r in self.results
        ]
        self.run: Callable[..., None] | None = None
        self.reason = choice.obstacle(device, mode) or self._choose(call, outs, exact)

    def _choose(self, call: Call, outs: Outs, exact: bool) -> str:
        results = self.outputs(call[0], outs)
        if all(result.numel() == 0 for result in results):
            self.run = lambda addresses: None
            return ""
        plan = call.plan(results)
        if isinstance(plan, str):
            return plan
        device = call[0].device
        failure = selfcheck.first_failure(plan.doubts, device) if exact or not plan.launch else None
        self.run = choice.bind(plan.launch, device) if plan.launch and not failure else plan.in_parts
        return failure or ""

    def check_memory(self, call: Call, outs: Outs, addresses: list[int]) -> None:
        placement = tuple(
            [
                gap if low < (gap := addresses[j] - addresses[i]) < high else None
                for i, j, low, high in self.neighbours
            ]
        )
        if placement not in self._safe_placements:
            check_memory(call, outs, self.results)
            if len(self._safe_placements) >= _MOST_PLACEMENTS:
                self._safe_placements.clear()
            self._safe_placements.add(placement)

    def outputs(self, first: Tensor, outs: Outs) -> list[Tensor]:
        tensors = []
        for place, result in enumerate(self.results):
            out = outs[place] if outs else None
            if out is None and self._like_first[place]:
                out = torch.empty_like(first)
            elif out is None:
                out = first.new_empty(result.shape, dtype=result.dtype)
            tensors.append(out)
        return tensors
