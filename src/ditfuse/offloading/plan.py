"""Decides what stays on the device within a budget, and learns what activations need."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ditfuse.offloading.cargo import SLOTS

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_GOLDEN = (math.sqrt(5) - 1) / 2
_MOST_CALLS = 64
MEASUREMENTS = 2
"""A first call also compiles and checks kernels, so the second says more."""


def bytes_in(memory: object) -> int:
    size = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b\s*", str(memory).lower())
    if isinstance(memory, str) and size:
        memory = float(size[1]) * (1024 if size[3] else 1000) ** _UNITS[size[2] or ""]
    if (
        isinstance(memory, bool)
        or not isinstance(memory, (int, float))
        or not 1 <= memory < math.inf
    ):
        raise ValueError(
            f'memory is {memory!r}; expected a number of bytes, or a size like "16GiB"'
        )
    return int(memory)


def in_gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


class Load(NamedTuple):
    """The bytes of a model's trunk and blocks."""

    trunk: int
    blocks: Sequence[int]

    @property
    def total(self) -> int:
        return self.trunk + sum(self.blocks)

    @property
    def least(self) -> int:
        """What it takes on the device if no block stays there, or else if all of its few do."""
        return min(self.trunk + SLOTS * max(self.blocks, default=0), self.total)


def spread(sizes: Sequence[int]) -> list[int]:
    """An order of blocks. Whichever start of it stays, the others' bytes lie evenly over the model.

    So the link is never short of work. A block of twice the size is half as likely to stream.
    """
    draws = [1 - (len(sizes) - 1 - block) * _GOLDEN % 1 for block in range(len(sizes))]
    return sorted(range(len(sizes)), key=lambda block: -draws[block] * sizes[block])


def residents(loads: Sequence[Load], room: float) -> list[set[int]]:
    """The blocks that stay, of models that run in turn. Their work hides the others' uploads."""
    everything = [set(range(len(load.blocks))) for load in loads]
    if sum(load.total for load in loads) <= room:
        return everything
    room -= sum(load.least for load in loads)
    kept = [every if load.least == load.total else set() for load, every in zip(loads, everything)]
    others = [
        (model, block)
        for model, every in enumerate(everything)
        for block in sorted(every - kept[model])
    ]
    for model, block in map(others.__getitem__, spread([loads[m].blocks[b] for m, b in others])):
        if loads[model].blocks[block] <= room:
            room -= loads[model].blocks[block]
            kept[model].add(block)
    return kept


class Workload(NamedTuple):
    kind: Hashable
    """All that is not a size, such as the method and whether a VAE is tiled."""
    sizes: tuple[int, ...]
    """The elements of each tensor that it is given."""


class Needs:
    """The memory that a model's calls have reserved beside its weights."""

    def __init__(self) -> None:
        self._known: dict[Workload, tuple[float, int]] = {}

    def is_measured(self, call: Workload) -> bool:
        return self._known.get(call, (0, 0))[1] >= MEASUREMENTS

    def of(self, call: Workload, extrapolate: bool) -> float:
        """Infinite where nothing is known. No more than attention grows, with a size's square."""
        if call in self._known:
            return self._known[call][0]
        bounds = [math.inf]
        for (kind, sizes), (need, _) in self._known.items():
            if extrapolate and (kind, len(sizes)) == (call.kind, len(call.sizes)):
                growth = (new / max(old, 1) for new, old in zip(call.sizes, sizes))
                bounds.append(need * max([1, *growth]) ** 2)
        return min(bounds)

    def note(self, call: Workload, need: float) -> None:
        known, count = self._known.pop(call, (0, 0))
        self._known[call] = need if count < MEASUREMENTS else max(need, known), count + 1
        if len(self._known) > _MOST_CALLS:
            del self._known[next(iter(self._known))]
