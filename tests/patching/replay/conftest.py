"""Without a GPU, a model of a CUDA graph stands in: it repeats operators, and runs no Python."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.patching.replay import gpu
from ditfuse.runtime.buffers import fill
from ditfuse.runtime.choice import backend
from ditfuse.runtime.tally import counting_apart


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if not function.is_view:  # It keeps each tensor's memory, as a graph keeps its address.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, results))
            self.calls.append((function, *call))
        return results

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for kept, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs))):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    fill(kept, new) if kept.stride() == new.stride() else kept.copy_(new)


class ModelledGpu:
    device = torch.device("cpu")

    def turn(self, buffers):
        return contextlib.nullcontext()

    def syncs(self):
        return contextlib.nullcontext([])

    def capture(self, work):
        with Recorder() as recorder:
            results = work()

        def replay():
            with backend("torch"), counting_apart():
                recorder.replay()

        return replay, results


@pytest.fixture(autouse=True)
def _replaying(request, monkeypatch):
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or "without_a_gpu" in request.node.name):
        monkeypatch.setattr(gpu, "gpu_of", lambda device: ModelledGpu())
    with torch.no_grad(), backend("auto" if has_gpu else "torch"):
        yield
