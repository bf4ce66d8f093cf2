"""Counts what ran as a kernel, and what did not and why."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class Tally:
    """The counts of the ops that run while it is current."""

    fused: int = 0
    reasons: Counter[str] = field(default_factory=Counter)


current_tally: ContextVar[Tally | None] = ContextVar("ditfuse_tally", default=None)


@contextlib.contextmanager
def counting() -> Iterator[Tally]:
    token = current_tally.set(tally := Tally())
    try:
        yield tally
    finally:
        current_tally.reset(token)


def note_fallback(reason: str) -> None:
    tally = current_tally.get()
    if tally is not None:
        tally.reasons[reason] += 1
