"""All that replay asks of a GPU: turns, the places at which it is waited for, and captures."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ditfuse.patching.replay import driver


class Gpu:
    """Graphs share memory pools and cuBLAS's workspace, so they must run one at a time."""

    lock = threading.RLock()

    def __init__(self, device: torch.device) -> None:
        self.device, self._last_turn = device, torch.cuda.Event()
        self._kinds = weakref.WeakKeyDictionary[driver.Graph, Hashable]()
        self._workspaces = torch.cuda.graph_pool_handle()

    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        """The one on which all graphs are captured."""
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().synchronize()  # That gives this thread a context.
            return driver.new_stream()

    @contextlib.contextmanager
    def turn(self, buffers: Sequence[Tensor]) -> Iterator[None]:
        """Puts the work inside after that of the last turn, whichever stream that was on."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._last_turn)
        for buffer in buffers:
            buffer.record_stream(stream)
        try:
            with torch.cuda.device(self.device):
                yield
        finally:
            self._last_turn.record(stream)

    @contextlib.contextmanager
    def syncs(self) -> Iterator[list[str]]:
        """Lists each place at which this thread waits for the GPU, which no graph can do."""
        places: list[str] = []
        thread, show = threading.get_ident(), warnings.showwarning
        mode = torch.cuda.get_sync_debug_mode()

        def note(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
            if "ynchroniz" not in str(message):
                show(message, category, file, line, *rest)
            elif "synchronizing CUDA" in str(message) and threading.get_ident() == thread:
                places.append(f"{file}:{line}")

        with warnings.catch_warnings():
            warnings.filterwarnings("always", ".*ynchroniz")
            warnings.showwarning = note  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                yield places
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def capture(self, work: Callable[[], Any], kind: Hashable) -> driver.Graph:
        """Graphs of one kind share a pool, which is freed with the last of them."""
        other = next((graph for graph, own in self._kinds.items() if own == kind), None)
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            self._make_workspaces()
            torch.cuda.empty_cache()  # The allocator cannot free its spare memory in a capture.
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
