"""On a GPU the link is real, but slow and with poisoned buffers. Without one it is simulated."""

import functools
import gc
import weakref

import pytest
import torch

from ditfuse.offloading import admission, budget, cargo, host, link
from ditfuse.offloading.link import Link
from ditfuse.runtime.choice import backend
from tests.offloading.simulation import POISON, SimulatedLink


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
        for module in (link, admission):
            monkeypatch.setattr(module, "link_to", lambda device: SimulatedLink())
    monkeypatch.setattr(cargo, "WHOLE", 0)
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
            return [set(budget.plan.spread([1] * n)[: int(n * share)]) for n in counts]

        monkeypatch.setattr(budget.plan, "residents", residents)

    set_share(0.4)
    return set_share


@pytest.fixture
def recipes(device):
    """Without a GPU they run on the ops' references, which is quick."""
    with torch.no_grad(), backend("auto" if device == "cuda" else "torch"):
        yield
