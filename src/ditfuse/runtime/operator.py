"""Runs an op's calls: traced, as a kernel, in parts or through the reference."""

from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ditfuse.runtime import selfcheck
from ditfuse.runtime.call import Call, Result
from ditfuse.runtime.choice import current_backend
from ditfuse.runtime.registration import evaluate, register, tensor_count
from ditfuse.runtime.route import Outs, Route
from ditfuse.runtime.tally import current_tally, note_fallback
from ditfuse.runtime.validation import check_call, check_out, out_label

Fields = tuple[Any, ...]
"""A `Call`, or to save time a plain tuple of its fields."""

MOST_KEYS = 256
_MOST_ROUTES_PER_KEY = 16  # They differ in strides, dtypes or the later operands' shapes.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_address = Tensor.data_ptr


class Operator:
    """One op. It takes a call, and an output or None for each result, and gives the results."""

    def __init__(self, name: str, call_type: Any, results: int = 1) -> None:
        self.name = name
        self.routes: dict[tuple[object, ...], tuple[Route, ...]] = {}
        self._type = call_type
        self._tensors = tensor_count(call_type)
        self._registered = register(
            name, call_type, lambda call: self._eager(tuple(call), (None,) * results)
        )

    def __call__(self, fields: Fields, outs: Outs) -> list[Tensor]:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self._traced(fields, outs)
        if torch._C._is_tracing():
            return self._fall_back(fields, outs, "torch.jit.trace cannot see kernels")
        return self._eager(fields, outs)

    def _traced(self, fields: Fields, outs: Outs) -> list[Tensor]:
        results = self._registered(*_protected(fields, outs))
        for place, (out, result) in enumerate(zip(outs, results)):
            if out is not None:
                check_out(out_label(place, len(outs)), out, Result(result.shape, result.dtype, ()))
        return [result if out is None else out.copy_(result) for out, result in zip(outs, results)]

    def _eager(self, fields: Fields, outs: Outs) -> list[Tensor]:
        """The hot path: it is written for speed, and asks each tensor only for its address."""
        tally, mode = current_tally.get(), current_backend.get()
        exact = mode == "auto" and (tally is None or tally.exact)
        slots = (*fields[: self._tensors], *outs)
        tensors = [tensor for tensor in slots if tensor is not None]
        try:
            addresses = list(map(_address, tensors))
            misaligned = gcd(16, *addresses) < 16 and tuple(a % 16 for a in addresses)
            key = (fields[0].shape, fields[self._tensors :], mode, exact, misaligned, len(tensors))
            candidates = self.routes.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # Not a tensor, or one without memory.
            return self._not_plain(fields, outs)
        for route in candidates:
            if route.matches(slots):
                break
        else:
            if not all(map(is_plain, tensors)):
                return self._not_plain(fields, outs)
            route = self._add_route(key, Route(self._type(*fields), outs, mode, exact))

        if route.gpu is not None and route.gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(route.gpu):
                return self._eager(fields, outs)
        if route.neighbours:
            route.check_addresses(fields, outs, addresses)
        if (route.differentiable and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
            return self._fall_back(fields, outs, "gradients are needed")
        if route.launch is None:
            return self._without_launch(route, fields, outs)

        results = []
        del addresses[route.inputs :]
        for allocate, out in zip(route.allocators, outs):
            results.append(result := allocate() if out is None else out)
            addresses.append(_address(result))
        route.launch(addresses)
        if route.neighbours:  # Autograd must learn that the caller's buffers changed.
            torch._C._increment_version(results)
        if tally is not None:
            tally.fused += 1
        return results

    def _add_route(self, key: tuple[object, ...], route: Route) -> Route:
        if route.reason != selfcheck.CAPTURING:
            if len(self.routes) >= MOST_KEYS:
                self.routes.clear()
            self.routes[key] = (route, *self.routes.get(key, ()))[:_MOST_ROUTES_PER_KEY]
        return route

    def _not_plain(self, fields: Fields, outs: Outs) -> list[Tensor]:
        check_call(self._type(*fields), outs)
        return self._fall_back(fields, outs, "an operand is not a plain tensor in memory")

    def _without_launch(self, route: Route, fields: Fields, outs: Outs) -> list[Tensor]:
        if route.in_parts is None:
            return self._fall_back(fields, outs, route.reason)
        note_fallback(f"{self.name}: {route.reason}")
        results = route.outputs(outs)
        route.in_parts(self._type(*fields), results)
        return results

    def _fall_back(self, fields: Fields, outs: Outs, reason: str) -> list[Tensor]:
        if current_backend.get() == "triton":
            raise RuntimeError(f"{self.name} cannot run its kernel: {reason}")
        note_fallback(f"{self.name}: {reason}")
        call: Call = self._type(*_protected(fields, outs))
        results = []
        for out, result in zip(outs, evaluate(call)):
            if out is not None:
                results.append(out.copy_(result))
            elif any(result is field for field in call):  # Passed through, but results are new.
                results.append(result.clone(memory_format=torch.contiguous_format))
            else:
                results.append(result.contiguous())
        return results


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are what its memory holds."""
    if type(tensor) not in _PLAIN_TYPES or not torch._C._has_storage(tensor):
        return False
    in_memory = tensor.data_ptr() != 0 or tensor.is_meta or tensor.numel() == 0
    return in_memory and not (tensor.is_neg() or tensor.is_conj())


def _differentiable(fields: Fields) -> bool:
    return any(isinstance(field, Tensor) and field.requires_grad for field in fields)


def _protected(fields: Fields, outs: Outs) -> Fields:
    """The fields, copied if a backward pass may need what an output overwrites."""
    if torch.is_grad_enabled() and any(out is not None for out in outs) and _differentiable(fields):
        return tuple(field.clone() if isinstance(field, Tensor) else field for field in fields)
    return fields
