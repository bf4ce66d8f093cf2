"""Registers an op with `torch.library`, for `torch.compile`, `torch.export` and dispatch modes.

The op is opaque, because Inductor would compile a visible kernel with multiply-add fusion on.
"""

import json
import operator
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any, get_args, get_origin

import torch
from torch import Tensor

from ditfuse.runtime.call import Call, Result, hints_of, tensor_places
from ditfuse.runtime.reference import evaluate
from ditfuse.runtime.validation import check_call

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    bool: "bool",
    float: "float",
    int: "SymInt",
    int | None: "SymInt?",
    torch.dtype | None: "ScalarType?",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}
_CONVERSIONS: dict[object, tuple[Callable[[Any], object], str]] = {
    bool: (bool, "True or False"),
    float: (float, "a number"),
    int: (operator.index, "an integer"),
    int | None: (operator.index, "an integer"),
    tuple[int, ...]: (tuple, "a sequence of integers"),
    tuple[float, ...]: (tuple, "a sequence of numbers"),
}


def with_plain_options(call: Any) -> Any:
    """The call with Python's own numbers as options, or the call itself if it has them already.

    Triton cannot take a NumPy number, and a tensor could change while it is a key of the cache.
    """
    changes = {}
    for (name, hint), value in zip(hints_of(type(call)).items(), call):
        if hint in _CONVERSIONS and not _is_plain_option(value, hint):
            convert, expected = _CONVERSIONS[hint]
            try:
                changes[name] = convert(value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"{name} is {value!r}; expected {expected}") from None
    return call._replace(**changes) if changes else call


def _is_plain_option(value: object, hint: Any) -> bool:
    plain = get_args(hint) if isinstance(hint, UnionType) else (get_origin(hint) or hint,)
    return type(value) in plain or isinstance(value, torch.SymInt)


def _schema(call_type: Any) -> str:
    """Defaults let a program that was exported before a field existed go on running."""

    def argument(name: str, hint: object) -> str:
        if name not in call_type._field_defaults:
            return f"{_SCHEMA_TYPES[hint]} {name}"
        default = call_type._field_defaults[name]
        text = json.dumps(default) if isinstance(default, (str, tuple)) else default
        return f"{_SCHEMA_TYPES[hint]} {name}={text}"

    return f"({', '.join(argument(*item) for item in hints_of(call_type).items())}) -> Tensor[]"


def _empty(like: Tensor, result: Result) -> Tensor:
    if result.strides is None:
        return like.new_empty(result.shape, dtype=result.dtype)
    return like.new_empty_strided(result.shape, result.strides, dtype=result.dtype)


def register(name: str, call_type: Any, run: Callable[[Call], list[Tensor]]) -> Any:
    """Defines `torch.ops.ditfuse.<name>`, with one argument for each field of `call_type`."""
    places = tensor_places(call_type)

    def real(*arguments: object) -> list[Tensor]:
        with torch.no_grad():
            return run(call_type(*arguments))

    def fake(*arguments: object) -> list[Tensor]:
        call = call_type(*arguments)
        return [_empty(call[0], result) for result in check_call(call, ())]

    def save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.save_for_backward(*(inputs[place] for place in places))
        ctx.options = {place: value for place, value in enumerate(inputs) if place not in places}

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        saved = ctx.options | dict(zip(places, ctx.saved_tensors))
        needed = ctx.needs_input_grad  # It is shorter where the last arguments had their defaults.
        wanted = [place for place in places if place < len(needed) and needed[place]]

        def reference(*inputs: Tensor) -> list[Tensor]:
            fields = saved | dict(zip(wanted, inputs))
            return evaluate(call_type(*(fields[place] for place in range(len(fields)))))

        pull_back = torch.func.vjp(reference, *(saved[place] for place in wanted))[1]
        found = dict(zip(wanted, pull_back(gradients)))
        # PyTorch takes an empty list of integers for one of tensors, and wants one back.
        return tuple([] if own == [] else found.get(place) for place, own in enumerate(needed))

    op = torch.library.custom_op(
        f"ditfuse::{name}", real, mutates_args=(), schema=_schema(call_type)
    )
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)
    return getattr(torch.ops.ditfuse, name).default
