"""`Outline`: which modules a model has, down to the marked blocks in its lists.

It is compared before each step. Looking inside those blocks too would cost a short step several
percent, and each has a record for that.
"""

import weakref
from collections.abc import Iterator
from itertools import chain

from torch import nn

from ditfuse.patching.forwards import MARK
from ditfuse.runtime.guards import identity


class Outline:
    """It keeps no module alive."""

    def __init__(self, model: nn.Module) -> None:
        found, opened = [model], {model}
        for parent in found:
            listed = isinstance(parent, nn.ModuleList)
            for child in parent._modules.values():
                if child is not None and child not in opened:
                    opened.add(child)
                    if not (listed and MARK in child.__dict__):
                        found.append(child)
        self._parents = [*map(weakref.ref, found)]
        self._all = [*map(weakref.ref, opened)]
        self._children = self._ids()

    def parents(self) -> Iterator[nn.Module]:
        """The modules outside of the blocks."""
        return (own for weak in self._parents if (own := weak()) is not None)

    def _ids(self) -> list[int]:
        children = [own._modules.values() for own in self.parents()]
        return [*map(identity, chain.from_iterable(children))]

    def fits(self, model: nn.Module) -> bool:
        """An id stands for its module only while that lives."""
        is_whole = None not in map(weakref.ref.__call__, self._all)
        return is_whole and self._parents[0]() is model and self._ids() == self._children
