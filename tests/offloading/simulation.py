import contextlib
import functools
import weakref

import torch

from ditfuse.offloading.link import Link

POISON = 0xFF  # A NaN in every format.


class SimulatedLink(Link):
    """Its device is other memory of the host. An upload happens only when it is waited for."""

    uploads = []  # noqa: RUF012

    def __init__(self):
        self.device, self._pending, self._buffers = torch.device("cpu"), [], []
        self.cached, self.cap, self.peak = 0, None, 0

    def _pin(self, buffer):
        return lambda: None

    @torch.inference_mode(False)
    def allocate(self, nbytes):
        buffer = torch.empty(nbytes, dtype=torch.uint8)
        self._buffers.append((weakref.ref(buffer.untyped_storage()), nbytes))
        self.peak = max(self.peak, self.reserved())
        return buffer

    def upload(self, copies):
        copies = [(target.fill_(POISON), source) for target, source, _ in copies]
        self.uploads.append(sum(len(target) for target, _ in copies))
        self._pending.append(copies)
        return len(self._pending)

    def wait_for(self, event, buffer=None):
        for copies in self._pending[:event]:
            while copies:
                torch.Tensor.copy_(*copies.pop())

    def answer(self, flag):
        return flag.item

    def uploads_so_far(self):
        return functools.partial(self.wait_for, len(self._pending))

    def finish_uploads(self):
        self.wait_for(len(self._pending))

    finish_all = finish_uploads

    def reserved(self):
        self._buffers = [(storage, n) for storage, n in self._buffers if storage() is not None]
        return self.cached + sum(nbytes for _, nbytes in self._buffers)

    def use(self, nbytes):
        """What a forward's activations do to the allocator."""
        if self.cap is not None and self.reserved() - self.cached + nbytes > self.cap:
            raise torch.OutOfMemoryError("over the cap")
        self.cached = max(self.cached, nbytes)
        self.peak = max(self.peak, self.reserved())

    def empty_cache(self):
        self.cached = 0

    def room(self, most=2**40):
        return min(most, 2**40)

    def pressure(self):
        return 0, 0

    @contextlib.contextmanager
    def capped(self, reserved):
        self.cap = reserved
        try:
            yield
        finally:
            self.cap = None
