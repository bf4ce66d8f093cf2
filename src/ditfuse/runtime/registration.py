"""Registers an op with `torch.library`, for `torch.compile`, `torch.export` and dispatch modes.

The op is opaque, because Inductor would compile a visible kernel with multiply-add fusion on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse.runtime.call import Call
from ditfuse.runtime.validation import check_call

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    bool: "bool",
    float: "float",
    int: "SymInt",
    int | None: "SymInt?",
    torch.dtype | None: "ScalarType?",
}


def tensor_count(call_type: Any) -> int:
    return sum(hint in (Tensor, Tensor | None) for hint in call_type.__annotations__.values())


def register(name: str, call_type: Any, run: Callable[[Call], list[Tensor]]) -> Any:
    """Defines `torch.ops.ditfuse.<name>`, with one argument for each field of `call_type`."""
    fields = ", ".join(
        f"{_SCHEMA_TYPES[t]} {field}" for field, t in call_type.__annotations__.items()
    )
    tensors = tensor_count(call_type)

    def real(*arguments: object) -> list[Tensor]:
        with torch.no_grad():
            return run(call_type(*arguments))

    def fake(*arguments: object) -> list[Tensor]:
        call = call_type(*arguments)
        return [call[0].new_empty(r.shape, dtype=r.dtype) for r in check_call(call, ())]

    def save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.options = inputs[tensors:]

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = [*ctx.saved_tensors, *ctx.options]
        wanted = [place for place in range(tensors) if ctx.needs_input_grad[place]]

        def reference(*inputs: Tensor) -> list[Tensor]:
            given = dict(zip(wanted, inputs))
            return evaluate(call_type(*(given.get(i, a) for i, a in enumerate(arguments))))

        pull_back = torch.func.vjp(reference, *(arguments[place] for place in wanted))[1]
        found = dict(zip(wanted, pull_back(gradients)))
        return tuple(found.get(place) for place in range(len(arguments)))

    op = torch.library.custom_op(
        f"ditfuse::{name}", real, mutates_args=(), schema=f"({fields}) -> Tensor[]"
    )
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)
    return getattr(torch.ops.ditfuse, name).default


def evaluate(call: Call) -> list[Tensor]:
    """The reference, out of autocast's reach: an op's dtypes depend on its inputs alone."""
    device = call[0].device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return call.reference()
    return call.reference()
