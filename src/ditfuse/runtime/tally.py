"""Counts what ran as a kernel, and what did not and why."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class Tally:
    """`fused` calls ran as kernels, and `reasons` counts the others by cause."""

    fused: int = 0
    reasons: Counter[str] = field(default_factory=Counter)

    @property
    def fallback(self) -> int:
        return self.reasons.total()

    def add(self, other: "Tally") -> None:
        self.fused += other.fused
        if other.reasons:
            self.reasons.update(other.reasons)

    def __str__(self) -> str:
        lines = [f"ditfuse: {self.fused} fused calls, {self.fallback} fallbacks"]
        return "\n".join(lines + [f"  {n} × {reason}" for reason, n in self.reasons.most_common()])


current_tally: ContextVar[Tally | None] = ContextVar("ditfuse_tally", default=None)
"""Where the ops count. Each step of a patched model has one of its own."""
watching_tally: ContextVar[Tally | None] = ContextVar("ditfuse_watching", default=None)
"""That of the nearest `counting()`, which such a step adds its counts to."""


@contextlib.contextmanager
def counting_apart() -> Iterator[Tally]:
    """Hides the calls inside from any counting around it."""
    tally = Tally()
    current, watching = current_tally.set(tally), watching_tally.set(tally)
    try:
        yield tally
    finally:
        current_tally.reset(current)
        watching_tally.reset(watching)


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
    tally = current_tally.get()
    if tally is not None:
        tally.add(counts)


def note_fallback(reason: str) -> None:
    tally = current_tally.get()
    if tally is not None:
        tally.reasons[reason] += 1


def summary(error: Exception) -> str:
    """An error in one line, for a reason."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
