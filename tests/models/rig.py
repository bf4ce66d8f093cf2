"""A stock model and its patched twin, with the same inputs."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.models.parts import norms
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime import backlog
from ditfuse.runtime.choice import backend
from tests.support.bits import as_on_gpu, assert_same_bits


def tensors_of(output):
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def attentions(model):
    return [
        m
        for name, m in model.named_modules()
        if hasattr(m, "processor") and "refiner_blocks" not in name
    ]


@contextlib.contextmanager
def on_kernels(gradients=False):
    """A GPU takes them as a user's does, after the self-check. The interpreter has to be asked."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend("auto" if torch.cuda.is_available() else "triton"))
        # Otherwise PyTorch would compute most of a small model's first step, and its plain norms.
        stack.enter_context(mock.patch.object(backlog, "PATIENCE", 0))
        stack.enter_context(mock.patch.object(norms, "SMALL", 0))
        if not gradients:  # The model of CUDA's arithmetic cannot be traced or transformed.
            stack.enter_context(torch.no_grad()), stack.enter_context(as_on_gpu())
        yield


def assert_same_attention_calls(stock, twin, inputs):
    """People put SageAttention in the function's place, and its fourth parameter is no mask."""
    found, attend = [], torch.nn.functional.scaled_dot_product_attention
    for model in (stock, twin):
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attend) as spy:
            model(**inputs)
        calls = [(call.args, sorted(call.kwargs.items())) for call in spy.call_args_list]
        found.append(tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), calls))
    assert found[1] == found[0] != []


class Rig:
    def __init__(self, sample, device, dtype=torch.bfloat16, batch=2):
        self.sample, self.device, self.dtype = sample, device, dtype
        self.stock = sample.model(dtype, device)
        self.inputs = sample.inputs(self.stock, dtype, device, batch)

    @functools.cached_property
    def twin(self):
        return copy.deepcopy(self.stock)

    def noise(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def run(self, model, **changes):
        with on_kernels():
            return model(**self.inputs | changes)

    def enable(self, feature, order):
        """Turns a feature on in both models, before or after the twin is patched."""
        models = self.stock, self.twin
        if order == "after":
            patch(self.twin)
        for model in models:
            torch.manual_seed(1)
            feature(model)
        if order == "before":
            patch(self.twin)

    def assert_same(self, **changes):
        """The twin has stock's bits, and kernels ran. Returns the output."""
        before = report(self.twin).fused
        expected = tensors_of(self.run(self.stock, **copy.deepcopy(changes)))
        assert all(tensor.isfinite().all() for tensor in expected)
        assert_same_bits(tensors_of(self.run(self.twin, **changes)), expected)
        assert report(self.twin).fused > before
        return expected[0]

    def assert_all_fused(self, **changes):
        patch(self.twin)
        self.assert_same(**changes)
        assert report(self.twin).reasons == {}
