"""All that replay asks of CUDA: one stream to capture on, and one pool, for each device."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class Gpu:
    """Graphs share its memory pool and cuBLAS's workspace, so they must run one at a time."""

    lock = threading.RLock()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream, self._last_turn = torch.cuda.Stream(device), torch.cuda.Event()
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    @contextlib.contextmanager
    def turn(self, buffers: Sequence[Tensor]) -> Iterator[None]:
        """Puts the work inside after that of the last turn, whichever stream that was on."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._last_turn)
        for buffer in buffers:
            buffer.record_stream(stream)
        try:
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

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that replays the work, and the results that each replay overwrites."""
        graph, others = torch.cuda.CUDAGraph(), list(self._graphs)
        pool = others[0].pool() if others else torch.cuda.graph_pool_handle()
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream), _no_collections():
            # cuBLAS keeps a workspace for each stream, which must not come from the pool.
            x = torch.zeros(16, 16, device=self.device, dtype=torch.bfloat16)
            torch.nn.functional.linear(x @ x, x, x[0])
            torch.cuda.empty_cache()  # The allocator cannot free its spare memory in a capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                self._end(graph, pool, x)
        self._graphs.add(graph)
        return functools.partial(torch.cuda.CUDAGraph.replay, graph), results

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any, scrap: Tensor) -> None:
        """After a broken capture, PyTorch's allocator and generator still think that it goes on."""
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # Some releases have done it themselves.
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
            self._graphs.clear()
            whole = torch.cuda.CUDAGraph()
            whole.capture_begin(capture_error_mode="thread_local")
            scrap.zero_()
            whole.capture_end()
            raise


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Destroying another graph in the middle of a capture would break it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None
