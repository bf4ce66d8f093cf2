"""The host's memory: how much of it may be pinned, and buffers that are."""

import contextlib
import ctypes
import math
import mmap
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

PINNED_SHARE = 0.75
"""Of the memory that is available or pinned already. Pinned pages can never be swapped out."""

_MADV_HUGEPAGE = 14  # Linux's number. conda-forge's Python has no name for it.
_CGROUP_FILES = {  # By controller: the folder, the limit, the use, and what of that can be dropped.
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""


def _number(file: Path, name: str = "", missing: float = 0) -> float:
    found = re.search(rf"^{name}:?\s*(\d+)", _text(file), re.MULTILINE)
    return int(found[1]) if found else missing


def _left_in_cgroups(root: Path) -> Iterator[float]:
    """The process's group and each above it. A container sees its own as the topmost."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_FILES:
            mount, limit, use, spare = _CGROUP_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / path for path in (own, *own.parents)):
                used = _number(folder / use) - _number(folder / "memory.stat", spare)
                yield _number(folder / limit, missing=math.inf) - used


def available(root: Path = Path("/")) -> float:
    """The bytes that this process can still take. It is 0 where the system does not say."""
    return min([1024 * _number(root / "proc/meminfo", "MemAvailable"), *_left_in_cgroups(root)])


class Pinned:
    """A buffer that a GPU can read by itself. PyTorch's own would round up to a power of two.

    When this object goes, the buffer becomes ordinary memory, which lasts as long as its views.
    """

    def __init__(self, nbytes: int, pin: Callable[[torch.Tensor], Callable[[], None]]) -> None:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Huge pages are far quicker to fill and to pin.
            memory.madvise(_MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        weakref.finalize(self, pin(self.bytes)).atexit = False
        _ALL.add(self)


_ALL: "weakref.WeakSet[Pinned]" = weakref.WeakSet()


def pinned_bytes() -> int:
    return sum(own.bytes.nbytes for own in list(_ALL))


def may_pin(nbytes: int) -> bool:
    pinned = pinned_bytes()
    return 0 < nbytes <= PINNED_SHARE * (available() + pinned) - pinned


def give_back_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, which would add up to a second copy of a model."""
    getattr(ctypes.pythonapi, "malloc_trim", int)(0)
