"""`Step`: all that the calls of one thread or task share, such as the backend and the counts."""

import contextlib
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.compiler import is_dynamo_compiling

from ditfuse.runtime.tally import Tally

_BACKENDS = ("auto", "triton", "torch")

log = logging.getLogger("ditfuse")


def valid_backend(name: str, source: str) -> str:
    if name not in _BACKENDS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(_BACKENDS)}")
    return name


class Step(NamedTuple):
    backend: str
    exact: bool = True
    """Whether "auto" runs only kernels that pass the self-check."""
    tally: Tally | None = None
    """Where the ops count. Each call of a patched model has one of its own."""
    watching: Tally | None = None
    """That of the nearest `counting()`, which such a call adds its counts to."""
    totals: tuple[Tally, ...] = ()
    """What such a call's counts are added to."""
    fusing: bool | None = None
    """Whether recipes run. It is None outside of a patched model's call."""
    frozen: bool = False
    """It is known that no gradient can start, although they are enabled."""
    trains: bool = False
    """Its recipes run where gradients are needed too."""
    hooked: WeakSet[object] | None = None
    """What it could not skip, if gradients may be needed."""
    has_ended: bool = False
    later: Any = None
    """The `Step` in which its backward pass and its recomputations run, maybe in another thread."""
    replayable: bool = False
    """It may become a CUDA graph, whose launches cost the host nothing."""
    graphs: Any = None
    """The model's `Graphs`, while its blocks are to be replayed one by one."""
    operators: Hashable = None
    """`settings.operators()`, which such a call reads once."""
    memo: dict[Any, Any] | None = None
    """What its blocks share."""
    backlog: Any = None
    """The `Backlog` that compiles its new kernels."""
    divert: Callable[[Any], None] | None = None
    """It is given each launch, and no kernel runs."""


_DEFAULT = Step(valid_backend(os.environ.get("DITFUSE_BACKEND") or "auto", "DITFUSE_BACKEND"))
_current = ContextVar("ditfuse_step", default=_DEFAULT)
current_step = _current.get


@contextlib.contextmanager
def within(**changes: Any) -> Iterator[None]:
    token = _current.set(current_step()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


def resumed(step: Step, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Does more work of a step that has ended. Several totals need a count of their own."""
    totals = step.totals if len(step.totals) > 1 else ()
    token = _current.set(step := step._replace(tally=Tally()) if totals else step)
    try:
        return work(*args, **kwargs)
    finally:
        _current.reset(token)
        for total in totals:
            total.add(step.tally)  # type: ignore[arg-type]


def may_need_gradients() -> bool:
    """For a recipe, which then must not write to a buffer. Compiled ones run only without them."""
    return torch.is_grad_enabled() and not is_dynamo_compiling() and not current_step().frozen


@contextlib.contextmanager
def counting_apart() -> Iterator[Tally]:
    """Hides the calls inside from any counting around it."""
    with within(tally=(tally := Tally()), watching=tally):
        yield tally


@contextlib.contextmanager
def counting() -> Iterator[Tally]:
    """Counts this thread's calls inside it: of ops, patched models and compiled graphs.

    What it gives is printable, and has `.fused`, `.fallback` and `.reasons`.
    """
    try:
        with counting_apart() as tally:
            yield tally
    finally:
        note_all(tally)


def note_all(counts: Tally) -> None:
    if (tally := current_step().tally) is not None:
        tally.add(counts)


def note_fallback(reason: str) -> None:
    log.debug("%s", reason)
    if (tally := current_step().tally) is not None:
        tally.reasons[reason] += 1
