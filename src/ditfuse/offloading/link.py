"""`Link`: all that offloading asks of a GPU. Uploads run on a stream of their own."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ditfuse.offloading import host
from ditfuse.runtime import memory
from ditfuse.runtime.streams import callers_stream

STAGE_BYTES = 2**24
"""Memory that is not pinned goes through two buffers of this size."""


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _stream_of(device)
        self._stages: list[tuple[Tensor, Any]] = []

    def _pin(self, buffer: Tensor) -> Callable[[], None]:
        runtime, portable = torch.cuda.cudart(), 1
        with torch.cuda.device(self.device):
            if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, portable)):
                # The next kernel raises the error, and clears it. `zeros` may launch none.
                torch.empty(1, device=self.device).neg_()
                raise RuntimeError("the driver pins no more memory")

        def unpin() -> None:
            self.finish_uploads()  # An early one may still be reading it.
            runtime.cudaHostUnregister(buffer.data_ptr())

        return unpin

    def pinned(self, nbytes: int) -> host.Pinned | None:
        """None if the host cannot spare so much."""
        with contextlib.suppress(OSError, RuntimeError):
            return host.Pinned(nbytes, self._pin) if host.may_pin(nbytes) else None
        return None

    def allocate(self, nbytes: int) -> Tensor:
        """PyTorch keeps each stream's memory apart, so no activation splits a weight's segment."""
        with (
            callers_stream(self.device),
            torch.cuda.stream(self._stream),
            torch.inference_mode(False),
        ):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def upload(self, copies: Iterable[tuple[Tensor, Tensor, bool]]) -> Any:
        """Starts each copy: to where, from where, and whether that is pinned. Gives their event."""
        with callers_stream(self.device), torch.cuda.stream(self._stream):
            for target, source, is_pinned in copies:
                if is_pinned:
                    target.copy_(source, non_blocking=True)
                else:
                    self._staged(target, source)
            return self._stream.record_event()

    def _staged(self, target: Tensor, source: Tensor) -> None:
        while len(self._stages) < 2:
            stage = torch.empty(STAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._stages.append((stage, torch.cuda.Event()))
        for there, here in zip(target.split(STAGE_BYTES), source.split(STAGE_BYTES)):
            self._stages.reverse()
            stage, read = self._stages[0]
            read.synchronize()
            there.copy_(stage[: len(here)].copy_(here), non_blocking=True)
            read.record(self._stream)

    def wait_for(self, event: Any, buffer: Tensor) -> None:
        """The current stream waits, and the host goes on."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        buffer.record_stream(stream)

    def answer(self, flag: Tensor) -> Callable[[], bool]:
        """Reads it later, and then waits only for the work that came before now."""
        copy = flag.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(self.device).record_event()
        return lambda: event.synchronize() or bool(copy)

    def uploads_so_far(self) -> Callable[[], None]:
        """Waits for those that have been started, and not for later ones."""
        return self._stream.record_event().synchronize

    def finish_uploads(self) -> None:
        self._stream.synchronize()

    def finish_all(self) -> None:
        torch.cuda.synchronize(self.device)

    def reserved(self) -> int:
        return memory.reserved(self.device)

    def empty_cache(self) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()

    def room(self, most: float = math.inf) -> float:
        return memory.room(self.device, most)

    def pressure(self) -> tuple[int, int]:
        """How often the cache has been emptied to make room, and how often that was not enough."""
        return memory.flushes(self.device), memory.shortages(self.device)

    @contextlib.contextmanager
    def capped(self, reserved: float) -> Iterator[None]:
        """At its cap, PyTorch frees what it has cached before it takes more."""
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        share = min(reserved / torch.cuda.mem_get_info(self.device)[1], before)
        cap = functools.partial(torch.cuda.set_per_process_memory_fraction, device=self.device)
        try:
            cap(share)
            yield
            cap(before)
        except BaseException:  # Unlike `finally`, it also covers a Ctrl-C in the line above.
            cap(before)
            raise


@functools.cache
def _stream_of(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def link_to(device: torch.device | str | int) -> Link | None:
    """None if that is no GPU of this machine."""
    device = torch.device(device)
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        return None
    return Link(
        torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    )
