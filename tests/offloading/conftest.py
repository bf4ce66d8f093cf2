"""On a GPU the link is real, but slow and with poisoned buffers. Without one it is simulated."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch

from ditfuse.offloading import budget, host, link, tenancy
from ditfuse.offloading.link import Link
from ditfuse.runtime.choice import backend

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

    def room(self):
        return 2**40

    def pressure(self):
        return 0, 0

    @contextlib.contextmanager
    def capped(self, reserved):
        self.cap = reserved
        try:
            yield
        finally:
            self.cap = None


def _slow_and_poisoned(upload, uploads):
    @functools.wraps(upload)
    def delayed(self, copies):
        copies = list(copies)
        uploads.append(sum(len(target) for target, *_ in copies))
        with torch.cuda.stream(self._stream):
            for target, *_ in copies:
                target.fill_(POISON)
            torch.cuda._sleep(3_000_000)
        return upload(self, copies)

    return delayed


@pytest.fixture
def uploads(device, monkeypatch):
    """The bytes of each upload. Models of any size are streamed, within budgets of any size."""
    gc.collect()
    sizes = []
    if device == "cuda":
        monkeypatch.setattr(Link, "upload", _slow_and_poisoned(Link.upload, sizes))
    else:
        monkeypatch.setattr(SimulatedLink, "uploads", sizes)
        for module in (link, tenancy):
            monkeypatch.setattr(module, "link_to", lambda device: SimulatedLink())
    monkeypatch.setattr(tenancy, "WHOLE", 0)
    monkeypatch.setattr(host, "_ALL", weakref.WeakSet())
    yield sizes
    if device == "cuda":  # A test may have interrupted the line that lifts the cap.
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def keep(uploads, monkeypatch):
    """Sets the share of each model's blocks that stays on the device, whatever the budget."""

    def set_share(share):
        def residents(loads, room):
            counts = [len(load.blocks) for load in loads]
            return [set(budget.plan.spread(n)[: int(n * share)]) for n in counts]

        monkeypatch.setattr(budget.plan, "residents", residents)

    set_share(0.4)
    return set_share


@pytest.fixture
def recipes(device):
    """Without a GPU they run on the ops' references, which is quick."""
    with torch.no_grad(), backend("auto" if device == "cuda" else "torch"):
        yield
