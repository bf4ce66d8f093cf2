"""Without a GPU, a model of a CUDA graph stands in: it repeats operators, and runs no Python."""

import contextlib
import functools
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.patching.replay import gpu, recording
from ditfuse.runtime.buffers import fill
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting_apart
from tests.patching.replay.pair import Pair


def at_its_address(x):
    """A graph owns the memory of what it computes, and knows only the address of all else."""
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), x.device, storage.nbytes()
    )
    return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if not (function.is_view and torch._C._is_alias_of(args[0], tree_leaves(results)[0])):
            operands = tree_map_only(torch.Tensor, self.operand, (args, kwargs or {}))
            kept = tree_map_only(torch.Tensor, torch.Tensor.detach, results)
            self.calls.append((function, *operands, kept))
        return results

    def operand(self, x):
        """A Python number comes as a tensor too."""
        return at_its_address(x) if x.dim() and x.is_cpu else x.detach()

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for kept, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs))):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    fill(kept, new) if kept.stride() == new.stride() else kept.copy_(new)


def zeroed(size, device):
    """Unlike a capture, the model computes, and must not be given a wild index."""
    return torch.UntypedStorage.from_buffer(bytes(size), dtype=torch.uint8)


class ModelledGpu:
    def __init__(self, device):
        self.device, self.lock = device, threading.RLock()

    def current_stream(self):
        return 0

    def in_turn(self, work, *arguments):
        return work(*arguments)

    def syncs(self):
        return contextlib.nullcontext([])

    def capture(self, work, kind):
        with Recorder() as recorder:
            results = work()

        def replay():
            with backend("torch"), counting_apart():
                recorder.replay()

        return SimpleNamespace(replay=replay, results=results)


@pytest.fixture
def no_model_of_a_gpu():
    """A test that asks for it sees a CPU as it is."""


@pytest.fixture(autouse=True)
def _replaying(request, monkeypatch):
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or "no_model_of_a_gpu" in request.fixturenames):
        monkeypatch.setattr(gpu, "gpu_of", functools.cache(ModelledGpu))
        monkeypatch.setattr(recording, "UntypedStorage", zeroed)
    with torch.no_grad(), backend("auto" if has_gpu else "torch"):
        yield


@pytest.fixture
def pair(device):
    return Pair(device)
