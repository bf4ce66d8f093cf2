"""What an op tells the runtime about one call."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, get_type_hints

import torch
from torch import Tensor

from ditfuse.runtime import settings
from ditfuse.runtime.experiment import Experiment
from ditfuse.runtime.launch import Launch, Launches

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

Shape = Sequence[int]
Outs = Sequence[Tensor | None]
"""For each result, the caller's buffer or None."""


class Result(NamedTuple):
    """One tensor that a call returns."""

    shape: Shape
    dtype: torch.dtype
    may_overwrite: tuple[str, ...] = ()
    """The inputs that `out=` may coincide with."""
    strides: Sequence[int] | None = None
    """None makes it contiguous."""


class Probe(NamedTuple):
    """A self-check of one stage: `matches(device, *question)` says if it has PyTorch's bits."""

    stage: str
    matches: Experiment[bool]
    question: tuple[Hashable, ...]


class Plan(NamedTuple):
    """How kernels compute a call."""

    launch: Launch | Launches | None
    """What computes the whole call, if anything does. It takes the tensors, then the results."""
    doubts: Sequence[Probe | str] = ()
    """Probes that the launch must pass, and reasons why it cannot be exact for this input."""
    in_parts: Callable[[Any, Outs], list[Tensor]] | None = None
    """Computes the call from smaller ops, where the launch is missing or not to be trusted."""
    elementwise: bool = False
    """It only maps or moves elements, so the self-check can try all bit patterns as input."""
    resizings: Callable[[Any, int], Iterator[Sequence[Shape | None]]] | None = None
    """Shapes for the tensors that bring a call to about that many elements, for the self-check.

    Without it, the self-check changes all axes of one size alike.
    """


class Call(Protocol):
    """A NamedTuple of tensors and hashable options, whose first field is a tensor.

    Its fields are the arguments of a registered op, so a new one goes last and has a default.
    """

    def __getitem__(self, index: Any, /) -> Any: ...

    def __iter__(self) -> Iterator[Any]: ...

    def labels(self) -> Sequence[str]:
        """The caller's names for the tensors."""

    def check(self) -> list[Result]:
        """Raises on invalid input, and otherwise says what the call returns."""

    def reference(self) -> list[Tensor]:
        """The specification, in plain PyTorch."""

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        """How kernels compute this call, or why none does.

        A call with backward kernels also has `derivative(results)`, which gives a `Derivative`,
        `InParts`, or why autograd is to follow the reference.
        """


hints_of: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


@functools.cache
def tensor_places(call_type: Any) -> tuple[int, ...]:
    hints = hints_of(call_type).values()
    return tuple(place for place, hint in enumerate(hints) if hint in (Tensor, Tensor | None))


def settings_of(call_type: Any) -> settings.Reader:
    """Reads the settings that can change its reference's bits. A call names them if it has more."""
    return getattr(call_type, "settings", settings.operators)


def tensors_of(call: Any) -> list[Tensor | None]:
    call_type: Any = type(call)
    return [call[place] for place in tensor_places(call_type)]


def with_tensors(call: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same call, with `change(tensor)` for each of its tensors."""
    return type(call)(*(change(field) if isinstance(field, Tensor) else field for field in call))
