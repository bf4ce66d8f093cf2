"""Counts what ran as a kernel, and what did not and why."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False)
class Tally:
    """The counts of the ops that run while it is current, and whether they must be exact."""

    exact: bool = True
    fused: int = 0
    reasons: Counter[str] = field(default_factory=Counter)


current_tally: ContextVar[Tally | None] = ContextVar("ditfuse_tally", default=None)


def note_fallback(reason: str) -> None:
    tally = current_tally.get()
    if tally is not None:
        tally.reasons[reason] += 1
