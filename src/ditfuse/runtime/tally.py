"""Counts what ran as a kernel, and what did not and why."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class Tally:
    """`fused` calls ran as kernels, and `reasons` counts the others by cause."""

    fused: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    graphs: int = 0
    """The calls of the compile backend's graphs."""

    @property
    def fallback(self) -> int:
        return self.reasons.total()

    def add(self, other: "Tally") -> None:
        self.fused += other.fused
        self.graphs += other.graphs
        if other.reasons:
            self.reasons.update(other.reasons)

    def __str__(self) -> str:
        lines = [f"ditfuse: {self.fused} fused calls, {self.fallback} fallbacks"]
        return "\n".join(lines + [f"  {n} × {reason}" for reason, n in self.reasons.most_common()])


def summary(error: Exception) -> str:
    """An error in one line, for a reason."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
