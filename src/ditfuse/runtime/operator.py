"""Runs an op's calls: traced, as a kernel, in parts or through the reference."""

import contextlib
import functools
from collections.abc import Sequence
from itertools import repeat
from math import gcd
from operator import is_not, mod
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ditfuse.runtime import choice
from ditfuse.runtime.backlog import COMPILING
from ditfuse.runtime.call import Outs, Result, settings_of, tensor_places
from ditfuse.runtime.gradients import NEEDED, Derivative, InParts, Node
from ditfuse.runtime.guards import picker
from ditfuse.runtime.overlap import is_plain
from ditfuse.runtime.reference import evaluate, laid_out, without_autocast
from ditfuse.runtime.registration import register, with_plain_options
from ditfuse.runtime.route import Route
from ditfuse.runtime.settings import operators
from ditfuse.runtime.step import current_step, note_fallback
from ditfuse.runtime.validation import check_everything, check_out, out_label

Fields = tuple[Any, ...]
"""A `Call`, or to save time a plain tuple of its fields."""

MOST_KEYS = 256
_MOST_ROUTES_PER_KEY = 16  # They differ in strides, dtypes or the later operands' shapes.
_address, _is_given = Tensor.data_ptr, functools.partial(is_not, None)

OPERATORS: list["Operator"] = []


class Operator:
    """One op. It takes a call, and an output or None for each result, and gives the results."""

    def __init__(self, name: str, call_type: Any, results: int = 1) -> None:
        self.name = name
        self.routes: dict[tuple[object, ...], tuple[Route, ...]] = {}
        self.call_type, self._settings = call_type, settings_of(call_type)
        places = tensor_places(call_type)
        self._tensors = picker(places)
        self._options = picker([p for p in range(len(call_type._fields)) if p not in places])
        self.no_outs = (None,) * results
        self.registered = register(
            name, call_type, lambda call: self(tuple(call), self.no_outs, eagerly=True)
        )
        OPERATORS.append(self)

    def __call__(self, fields: Fields, outs: Outs, eagerly: bool = False) -> list[Tensor]:
        """The hot path: it is written for speed, and asks each tensor only for its address."""
        if not eagerly:
            if is_dynamo_compiling():
                return self._traced(fields, outs)
            if _len_torch_dispatch_stack() or _is_tracing() or _are_functorch_transforms_active():
                return self._under_a_mode(fields, outs)
        step, slots = current_step(), (*self._tensors(fields), *outs)
        mode, exact, switches = step.backend, step.exact, step.operators
        if switches is None or self._settings is not operators:
            switches = self._settings()
        tensors: list[Any] = [*filter(_is_given, slots)]
        try:
            addresses = [*map(_address, tensors)]
            misaligned = gcd(16, *addresses) < 16 and (*map(mod, addresses, repeat(16)),)
            options = self._options(fields)
            key = (fields[0].shape, options, mode, exact, switches, misaligned, len(tensors))
            candidates = self.routes.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # Not a tensor, or one without memory.
            return self._unusual(fields, outs)
        for route in candidates:
            if route.matches(*route.present(slots)):
                break
        else:
            call = self.call_type(*fields)
            if with_plain_options(call) is not call or not all(map(is_plain, tensors)):
                return self._unusual(fields, outs)
            route = self._add_route(key, Route(call, outs, mode, exact and mode == "auto"))

        if route.gpu is not None and route.gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(route.gpu):
                return self(fields, outs, eagerly=True)
        if route.neighbours:
            route.check_addresses(fields, outs, addresses)
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
            return self._fall_back(fields, outs, route.results, NEEDED)
        if route.differentiable and torch.is_grad_enabled():
            way = route.derivative = route.derivative or self._derivative(fields, route.results)
            if type(way) is Node and route.launch and not (route.neighbours or eagerly):
                return way.apply(functools.partial(route.run, addresses, step.tally), fields)
            return self._with_gradients(way, fields, outs, route.results)
        if route.launch is None:
            return self._without_launch(route, fields, outs)

        if route.writes_only_outs:  # Their addresses are in the list already.
            results: list[Any] = list(outs)
        elif not route.neighbours:  # No output was given. `route.run` would cost a frame.
            results = []
            for allocate in route.allocators:
                results.append(result := allocate())
                addresses.append(_address(result))
        else:
            results = []
            del addresses[route.inputs :]
            for allocate, out in zip(route.allocators, outs):
                results.append(result := allocate() if out is None else out)
                addresses.append(_address(result))
        route.launch(addresses)
        if route.neighbours:  # Autograd must learn that the caller's buffers changed.
            torch._C._increment_version(results)
        if step.tally is not None:
            step.tally.fused += 1
        return results

    def in_backward(self, call: Any, is_usual: bool) -> list[Tensor]:
        """An unusual gradient is transposed. PyTorch passes that on, which decides later bits."""
        # A mode may decompose PyTorch's derivatives, as `FlopCounterMode` does SiLU's.
        is_watched = _len_torch_dispatch_stack() and is_in_torch_dispatch_mode(False)
        if is_usual and not is_watched:
            return self(call, self.no_outs)
        cause = "a dispatch mode is on" if is_usual else "its gradient is transposed"
        note_fallback(f"{self.name}: {cause}")
        return evaluate(call)

    def _derivative(self, fields: Fields, results: Sequence[Result]) -> Node | InParts | str:
        """It must not depend on the backend, which another thread may not know."""
        call = self.call_type(*fields)
        if not (hasattr(call, "derivative") and _differentiable(fields)):
            return NEEDED
        if reason := choice.obstacle(call[0].device, "triton"):
            return reason
        derivative = call.derivative(results)
        return Node(call, derivative) if isinstance(derivative, Derivative) else derivative

    def _with_gradients(
        self, way: Node | InParts | str, fields: Fields, outs: Outs, results: Sequence[Result]
    ) -> list[Tensor]:
        if isinstance(way, str) or _are_functorch_transforms_active():
            return self._fall_back(fields, outs, results, way if isinstance(way, str) else NEEDED)
        writes = any(map(_is_given, outs))
        fields = _protected(fields, outs) if writes else fields
        if isinstance(way, Node):
            values = way.apply(functools.partial(self, fields, self.no_outs), fields)
        else:
            if way.reason:
                note_fallback(f"{self.name}: {way.reason}")
            values = without_autocast(way.run, self.call_type(*fields), self.no_outs)
        return _written(values, outs) if writes else values

    def _under_a_mode(self, fields: Fields, outs: Outs) -> list[Tensor]:
        if is_compiling():
            return self._traced(fields, outs)
        if _len_torch_dispatch_stack():
            call = with_plain_options(self.call_type(*fields))
            results = check_everything(call, outs)
            if torch.is_grad_enabled() and not isinstance(
                way := self._derivative(call, results), str
            ):
                return self._with_gradients(way, call, outs, results)
            return self._traced(call, outs)
        if _is_tracing():
            return self._checked_fall_back(fields, outs, "torch.jit.trace cannot see kernels")
        if not all(is_plain(x) for x in (*fields, *outs) if isinstance(x, Tensor)):
            return self._unusual(fields, outs)
        with torch._C._DisableFuncTorch():  # It would wrap even a result of constants.
            return self(fields, outs, eagerly=True)

    def _traced(self, fields: Fields, outs: Outs) -> list[Tensor]:
        results = self.registered(*_protected(fields, outs))
        for place, (out, result) in enumerate(zip(outs, results)):
            if out is not None:
                check_out(out_label(place, len(outs)), out, Result(result.shape, result.dtype))
        return _written(results, outs)

    def _add_route(self, key: tuple[object, ...], route: Route) -> Route:
        if route.lasts:
            if len(self.routes) >= MOST_KEYS:
                self.routes.clear()
            self.routes[key] = (route, *self.routes.get(key, ()))[:_MOST_ROUTES_PER_KEY]
        return route

    def _unusual(self, fields: Fields, outs: Outs) -> list[Tensor]:
        """An option is not of its plain type, or an operand is not a plain tensor."""
        call = self.call_type(*fields)
        if (plain := with_plain_options(call)) is not call:
            return self(plain, outs)
        return self._checked_fall_back(fields, outs, "an operand is not a plain tensor in memory")

    def _without_launch(self, route: Route, fields: Fields, outs: Outs) -> list[Tensor]:
        if route.reason == COMPILING:
            return self._meanwhile(route, fields, outs)
        if route.in_parts is None:
            return self._fall_back(fields, outs, route.results, route.reason)
        if route.reason:
            note_fallback(f"{self.name}: {route.reason}")
        return without_autocast(route.in_parts, tuple.__new__(self.call_type, fields), outs)

    def _meanwhile(self, route: Route, fields: Fields, outs: Outs) -> list[Tensor]:
        """This is no fallback. If only the kernel fits in memory, the call waits for it."""
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._by_reference(fields, outs, route.results)
        current_step().backlog.finish()
        return self(fields, outs, eagerly=True)

    def _checked_fall_back(self, fields: Fields, outs: Outs, reason: str) -> list[Tensor]:
        return self._fall_back(
            fields, outs, check_everything(self.call_type(*fields), outs), reason
        )

    def _fall_back(
        self, fields: Fields, outs: Outs, results: Sequence[Result], reason: str
    ) -> list[Tensor]:
        if current_step().backend == "triton":
            raise RuntimeError(f"{self.name} cannot run its kernel: {reason}")
        note_fallback(f"{self.name}: {reason}")
        return self._by_reference(fields, outs, results)

    def _by_reference(self, fields: Fields, outs: Outs, results: Sequence[Result]) -> list[Tensor]:
        """It writes to no output until it has all the memory that it needs."""
        call = self.call_type(*_protected(fields, outs))
        inputs, values = set(map(id, self._tensors(call))), []
        for out, result, value in zip(outs, results, evaluate(call)):
            if out is None:  # A reference may pass an input through, but results are new.
                value = laid_out(value.clone() if id(value) in inputs else value, result)
            values.append(value)
        return _written(values, outs)


def _written(values: Sequence[Tensor], outs: Outs) -> list[Tensor]:
    return [value if out is None else out.copy_(value) for out, value in zip(outs, values)]


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _differentiable(fields: Fields) -> bool:
    return any(isinstance(field, Tensor) and field.requires_grad for field in fields)


def _protected(fields: Fields, outs: Outs) -> Fields:
    """The fields, copied if a backward pass may need what an output overwrites."""
    if torch.is_grad_enabled() and any(out is not None for out in outs) and _differentiable(fields):
        return tuple(field.clone() if isinstance(field, Tensor) else field for field in fields)
    return fields
