"""A stream and graphs straight from the GPU's driver.

PyTorch's own would not do. Its streams are handed out in turn, so another thread could be given the
one that is being captured. In 2.11 its capture takes the default generator from all other threads.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.cuda._utils import _check_cuda, _get_gpu_runtime_library

_NON_BLOCKING, _RELAXED, _FREE_ON_LAUNCH = 1, 2, ctypes.c_ulonglong(1)
_CUDA_NAMES = {
    "StreamCreateWithFlags": "StreamCreate",
    "StreamBeginCapture": "StreamBeginCapture_v2",
}
_library = functools.cache(_get_gpu_runtime_library)


@functools.cache
def _function(name: str) -> Any:
    own = f"hip{name}" if torch.version.hip else f"cu{_CUDA_NAMES.get(name, name)}"
    return getattr(_library(), own)


def _made_by(name: str, *arguments: object) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _check_cuda(_function(name)(ctypes.byref(handle), *arguments))
    return handle


def _current_stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def new_stream() -> torch.cuda.Stream:
    """One on the current device that nobody else is given. It is never destroyed."""
    return torch.cuda.ExternalStream(_made_by("StreamCreateWithFlags", _NON_BLOCKING).value)


class Graph:
    """The work that a function has put on the current stream, whose `results` it overwrites."""

    def __init__(self, work: Callable[[], Any], pool: tuple[int, int]) -> None:
        self.pool, device = pool, torch.cuda.current_device()
        stream, recorded = _current_stream(), ctypes.c_void_p()
        torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
        release = _at_death(self, torch._C._cuda_releasePool, device, pool)
        try:
            try:
                _check_cuda(_function("StreamBeginCapture")(stream, _RELAXED))
                self.results = work()
            finally:
                status = _function("StreamEndCapture")(stream, ctypes.byref(recorded))
                torch._C._cuda_endAllocateToPool(device, pool)
            _check_cuda(status)
            self._handle = _made_by("GraphInstantiateWithFlags", recorded, _FREE_ON_LAUNCH)
        except BaseException:
            release()
            raise
        finally:
            if recorded:
                _function("GraphDestroy")(recorded)
        _at_death(self, _function("GraphExecDestroy"), self._handle)

    def replay(self) -> None:
        _check_cuda(_function("GraphLaunch")(self._handle, _current_stream()))


def _at_death(owner: object, function: Callable[..., object], *arguments: object) -> Any:
    finalizer = weakref.finalize(owner, function, *arguments)
    finalizer.atexit = False
    return finalizer
