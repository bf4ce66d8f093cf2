"""All that replay asks of a GPU: turns, the places at which it is waited for, and captures."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from ditfuse.patching.replay import driver
from ditfuse.runtime.streams import callers_stream


class _Syncs:
    """PyTorch's switch and Python's warnings are the process's, so threads share one watch."""

    def __init__(self) -> None:
        self._places: dict[int, list[str]] = {}
        self._lock, self._watch = threading.Lock(), contextlib.ExitStack()

    @contextlib.contextmanager
    def of_this_thread(self) -> Iterator[list[str]]:
        """Lists each place at which it waits for a GPU, which no graph can do."""
        with self._lock:
            if not self._places:
                self._start()
            places = self._places[threading.get_ident()] = []
        try:
            yield places
        finally:
            with self._lock:
                del self._places[threading.get_ident()]
                if not self._places:
                    self._watch.close()

    def _start(self) -> None:
        show, mode = warnings.showwarning, torch.cuda.get_sync_debug_mode()

        def note(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
            if "ynchroniz" not in str(message):
                show(message, category, file, line, *rest)
            elif "synchronizing CUDA" in str(message):
                self._places.get(threading.get_ident(), []).append(f"{file}:{line}")

        self._watch.enter_context(warnings.catch_warnings())
        self._watch.callback(torch.cuda.set_sync_debug_mode, mode)
        warnings.filterwarnings("always", ".*ynchroniz")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode(mode or "warn")


_SYNCS = _Syncs()


class Gpu:
    """Graphs share memory pools and cuBLAS's workspace, so they must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._last_turn = device, torch.cuda.Event()
        self._last_stream, self.lock = torch.cuda.current_stream(device), threading.RLock()
        self._kinds = weakref.WeakKeyDictionary[driver.Graph, Hashable]()
        self._workspaces = torch.cuda.graph_pool_handle()

    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        """The one on which all graphs are captured."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().synchronize()  # That gives this thread a context.
            return driver.new_stream()

    def current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def in_turn(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Puts the work after that of the last turn, whichever stream that was on."""
        if torch._C._cuda_getDevice() != self.device.index:
            with torch.cuda.device(self.device):
                return self.in_turn(work, *arguments)
        if (stream := self._last_stream).cuda_stream != self.current_stream():
            (stream := torch.cuda.current_stream()).wait_event(self._last_turn)
            self._last_stream = stream
        try:
            return work(*arguments)
        finally:
            self._last_turn.record(stream)

    def syncs(self) -> contextlib.AbstractContextManager[list[str]]:
        return _SYNCS.of_this_thread()

    def capture(self, work: Callable[[], Any], kind: Hashable) -> driver.Graph:
        """Graphs of one kind share a pool, which is freed with the last of them."""
        other = next((graph for graph, own in self._kinds.items() if own == kind), None)
        device = self.device
        with torch.cuda.device(device), callers_stream(device), torch.cuda.stream(self.stream):
            self._make_workspaces()
            # The allocator cannot free its spare memory in a capture. Doing that here takes long.
            spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if other is None or spare > torch.cuda.mem_get_info()[0]:
                torch.cuda.empty_cache()
            graph = driver.Graph(work, other.pool if other else torch.cuda.graph_pool_handle())
        self._kinds[graph] = kind
        return graph

    def _make_workspaces(self) -> None:
        """PyTorch keeps one for cuBLAS on each stream, and may drop it while a graph still uses it.

        So they come from a pool that is never released, and that serves nothing else.
        """
        x = torch.zeros(16, 16, device=self.device, dtype=torch.bfloat16)
        y = torch.empty_like(x)
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._workspaces)
        try:
            torch.mm(x, x, out=y)
            torch.addmm(x[0], x, x.t(), out=y)
        finally:
            torch._C._cuda_endAllocateToPool(self.device.index, self._workspaces)


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None
