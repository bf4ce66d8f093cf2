"""A recomputation under PyTorch's checkpoint goes the way that its own forward pass went."""

import contextlib
import functools
import gc

import pytest
import torch
from torch.utils import checkpoint as pytorchs

from ditfuse.patching import recomputation
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.training import trained
from tests.models.rig import Rig
from tests.models.training import forward, training, with_lora
from tests.support.bits import assert_same_bits

pytestmark = pytest.mark.without_a_gpu

checkpoint = functools.partial(pytorchs.checkpoint, use_reentrant=False)


@pytest.fixture
def rig(device):
    rig = Rig(SAMPLES["flux2"].small(), device)
    rig.enable(with_lora, "after")
    with training(), backend("auto" if torch.cuda.is_available() else "torch"):
        yield rig


@contextlib.contextmanager
def watching(model, is_on=True):
    block = model.transformer_blocks[0]
    inner = (block.norm1, block.attn.norm_q, block.ff.act_fn) if is_on else ()
    with contextlib.ExitStack() as stack:
        for module in inner:
            stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


def loss_of(rig, model, is_watched=False):
    with watching(model, is_watched):
        return forward(model, rig.inputs, torch.bfloat16)[0].float().square().sum()


def assert_same_gradients(rig, loss, is_watched=False):
    """Of two backward passes, since each has a recomputation of its own."""
    found = []
    for model in (rig.stock, rig.twin):
        gradients = functools.partial(torch.autograd.grad, loss(model), trained(model))
        with watching(model, is_watched):
            found.append([*gradients(retain_graph=True), *gradients()])
    assert_same_bits(*found)
    assert report(rig.twin).fallback + report(rig.twin).fused


@pytest.mark.parametrize("watched", [(True, False), (False, True)])
def test_two_forward_passes_with_other_hooks_share_a_backward_pass(rig, watched):
    rig.enable(lambda model: model.enable_gradient_checkpointing(checkpoint), "after")
    assert_same_gradients(rig, lambda model: sum(loss_of(rig, model, own) for own in watched))


@pytest.mark.parametrize("around", ["forward", "backward"])
def test_a_hook_comes_or_goes_after_a_checkpoint_around_the_model(rig, around):
    def loss(model):
        with watching(model, around == "forward"):
            return checkpoint(loss_of, rig, model)

    assert_same_gradients(rig, loss, around == "backward")


@pytest.mark.parametrize("nested", [False, True])
def test_one_checkpoint_holds_two_steps_with_other_hooks(rig, nested):
    def both(model):
        return loss_of(rig, model, True) * loss_of(rig, model)

    if nested:
        rig.enable(lambda model: model.enable_gradient_checkpointing(), "after")
    assert_same_gradients(rig, lambda model: checkpoint(both, model))


@pytest.mark.parametrize("around", ["blocks", "model"])
def test_a_model_that_is_patched_between_its_passes(rig, around):
    def loss(model):
        is_twin = model is rig.twin
        if around == "blocks":
            model.enable_gradient_checkpointing()
        unpatch(model)
        found = checkpoint(loss_of, rig, model) if around == "model" else loss_of(rig, model)
        if is_twin:
            patch(model)
            loss_of(rig, model)
        return found

    assert_same_gradients(rig, loss)


def test_a_checkpoint_of_another_library_goes_on_with_the_last_step(rig, monkeypatch):
    monkeypatch.setattr(recomputation, "_frames", lambda pack: (None, None))
    rig.enable(lambda model: model.enable_gradient_checkpointing(checkpoint), "after")
    assert_same_gradients(rig, lambda model: loss_of(rig, model, True))


def test_a_reentrant_checkpoint_under_other_hooks_sees_a_hook_that_came_later(rig):
    reentrant, found = functools.partial(checkpoint, use_reentrant=True), []
    x = rig.inputs["hidden_states"].requires_grad_()
    for model in (rig.stock, rig.twin):
        model.enable_gradient_checkpointing(reentrant)
        for _ in range(2):
            x.grad = None
            with torch.autograd.graph.save_on_cpu():
                loss_of(rig, model).backward()
            model.transformer_blocks[0].norm1.register_forward_hook(lambda _, __, y: y * 0.5)
        found.append(x.grad)
    assert_same_bits(*found)


def test_nothing_outlives_the_backward_pass(rig):
    rig.twin.enable_gradient_checkpointing(checkpoint)
    gc.collect()
    loss = loss_of(rig, rig.twin)
    assert recomputation._calls
    loss.backward()
    del loss
    assert not (recomputation._calls or recomputation._remaining)
