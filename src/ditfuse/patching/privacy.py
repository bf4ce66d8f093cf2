"""Which results of glue no code but a direct block's own has seen, or ever will.

Glue notes only what it makes for a block's layers, and the notes are dropped whenever a call comes
from outside. So a direct layer that is given a noted tensor has it from its own block.
"""

import threading
import weakref

from torch import Tensor

from ditfuse.runtime.guards import identity


class _Notes(threading.local):
    def __init__(self) -> None:
        self.tensors: dict[int, weakref.ref[Tensor]] = {}


_notes = _Notes()


def note_private(x: Tensor) -> None:
    _notes.tensors[identity(x)] = weakref.ref(x)


def is_private(x: Tensor) -> bool:
    noted = _notes.tensors.get(identity(x))
    return noted is not None and noted() is x


def forget_private() -> None:
    _notes.tensors.clear()
