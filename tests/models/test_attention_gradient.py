"""cuDNN's plan for attention's backward pass. Without a GPU, the CPU's kernel stands in for it."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ditfuse.models.denoisers import flux, flux2  # noqa: F401  They tie this file to its recipes.
from ditfuse.models.parts import attention_gradient
from ditfuse.runtime.choice import backend
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.training import deterministic, trained
from tests.models.rig import Rig, on_kernels

pytestmark = pytest.mark.long

_NEW_LENGTHS = itertools.count(23, 2)  # No other test has these, and so no plan.


class Plans:
    """As PyTorch 2.11 keeps them."""

    def __init__(self, device, name, monkeypatch):
        self.strides, self.calls, self.misread = {}, 0, 0
        self.rig = Rig(dataclasses.replace(SAMPLES[name].small(), text=next(_NEW_LENGTHS)), device)
        self.rig.enable(torch.nn.Module.requires_grad_, "after")
        with deterministic():
            self.due = self._gradients(self.rig.stock)
        self.device, self._attend = device, F.scaled_dot_product_attention
        monkeypatch.setattr(F, "scaled_dot_product_attention", self._watched)
        if device == "cpu":
            name = "ScaledDotProductFlashAttentionForCpuBackward0"
            monkeypatch.setattr(attention_gradient, "CUDNN_BACKWARD", name)

    def _watched(self, query, key, value, **options):
        def note(_, given):
            first = self.strides.setdefault(plan, given[0].stride())
            self.calls += 1
            self.misread += first != given[0].stride()

        plan = tuple((x.shape, x.stride()) for x in (query, key, value))
        y = self._attend(query, key, value, **options)
        y.grad_fn.register_hook(note)
        return y

    def _gradients(self, model):
        loss = model(**self.rig.inputs)[0].float().square().mean()
        return torch.cat([y.flatten() for y in torch.autograd.grad(loss, trained(model))]).float()

    def misreadings(self, name):
        """In a step of that model. Deterministic mode has another kernel, and so other bits."""
        self.calls = self.misread = 0
        on_gpu = self.device == "cuda"
        kernel = SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION
        with (
            on_kernels(gradients=True),
            backend("auto" if on_gpu else "torch"),
            sdpa_kernel(kernel),
        ):
            got = self._gradients(getattr(self.rig, name))
        assert self.calls == 2 and (got - self.due).norm() < 0.05 * self.due.norm()
        return self.misread


@pytest.mark.parametrize("order", [("stock", "twin"), ("twin", "stock")], ids=" then ".join)
def test_a_stock_and_a_patched_klein_share_their_plans(device, order, monkeypatch):
    plans = Plans(device, "flux2", monkeypatch)
    assert [plans.misreadings(name) for name in order] == [0, 0] and len(plans.strides) == 2


@pytest.mark.parametrize("kind", ["native", "_native_cudnn"])
@pytest.mark.parametrize("name", ["flux", "flux2"])
def test_both_kinds_of_block_keep_to_the_first_ones_plan(device, name, kind, monkeypatch):
    plans = Plans(device, name, monkeypatch)
    if kind != "native":
        if device == "cpu":
            pytest.skip("the backend needs a GPU")
        for module in plans.rig.twin.modules():
            if hasattr(getattr(module, "processor", None), "_attention_backend"):
                module.processor._attention_backend = kind
    assert plans.misreadings("twin") == 0


@pytest.mark.cpu_only("cuDNN would read past a gradient")
def test_a_patched_flux_keeps_to_the_plan_that_a_stock_one_has_broken(monkeypatch):
    plans = Plans("cpu", "flux", monkeypatch)
    assert [plans.misreadings(name) for name in ("stock", "twin")] == [1, 0]
