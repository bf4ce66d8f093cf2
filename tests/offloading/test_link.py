"""The real link. Without a GPU, a model stands for the thread's stream and the allocator's cap."""

import itertools
from unittest import mock

import pytest
import torch

from ditfuse.offloading import link
from tests.support.interrupts import is_interrupted


class Cuda:
    def __init__(self):
        self.current, self.fraction = "the caller's", 1.0

    def current_stream(self, device=None):
        return self.current

    def stream(cuda, stream):
        class Change:
            def __enter__(self):
                self.before, cuda.current = cuda.current, stream

            def __exit__(self, *_):
                cuda.current = self.before

        return Change()

    def get_per_process_memory_fraction(self, device=None):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, device=None):
        self.fraction = fraction

    def mem_get_info(self, device):
        return 2**37, 2**37


@pytest.fixture
def real(device, monkeypatch):
    if device == "cuda":
        return link.link_to(device)
    cuda = Cuda()
    for name in (name for name in vars(Cuda) if not name.startswith("_")):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(link, "_stream_of", lambda device: mock.Mock())
    return link.Link(torch.device("cpu"))


def test_ctrl_c_at_any_line_leaves_the_stream_and_the_cap_as_they_were(real):
    """On another stream, the thread's later work would race with that of other threads."""

    def state():
        return torch.cuda.current_stream(), torch.cuda.get_per_process_memory_fraction(real.device)

    def work():
        with real.capped(2**36):
            real.upload([(real.allocate(8), torch.zeros(8, dtype=torch.uint8), True)])

    before = state()
    for line in itertools.count():
        interrupted = is_interrupted(work, link.__file__, line)
        assert state() == before, line
        if not interrupted:
            break
    assert line > 10
