"""Our checkpoint, in the place of diffusers' default. The families' contracts use it too."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils import checkpoint as pytorchs

from ditfuse.patching import checkpoint
from ditfuse.patching.patcher import unpatch
from ditfuse.runtime.choice import backend
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.training import trained
from tests.models.rig import Rig
from tests.models.training import assert_same_step, loss_of, training, with_lora
from tests.support.bits import assert_same_bits

BF16 = torch.bfloat16


@pytest.fixture
def frames(monkeypatch):
    made = []

    class Noted(checkpoint._Frame):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(weakref.ref(self))

    monkeypatch.setattr(checkpoint, "_Frame", Noted)
    with training(), backend("auto" if torch.cuda.is_available() else "torch"):
        yield made


def checkpointed(device, order="after", family="flux2", **lora):
    def enable(model):
        with_lora(model, **lora)
        model.enable_gradient_checkpointing()

    rig = Rig(SAMPLES[family].small(), device)
    rig.enable(enable, order)
    return rig


@pytest.mark.parametrize(("order", "family"), [("before", "flux2"), ("after", "sdxl")])
def test_dropout_draws_the_same_again_and_leaves_the_generators_as_stock(
    device, frames, order, family
):
    rig, found = checkpointed(device, order, family, lora_dropout=0.25), []
    for model in (rig.stock, rig.twin):
        torch.manual_seed(4)
        loss, between = loss_of(model, rig.inputs), torch.rand(3, device=device)
        gradients = torch.autograd.grad(loss, trained(model), materialize_grads=True)
        found.append([*gradients, between, torch.rand(3, device=device)])
    assert_same_bits(*found)
    assert frames


def test_two_backward_passes_and_then_nothing_is_left_for_the_garbage_collector(device, frames):
    rig = checkpointed(device)
    gc.disable()
    try:
        loss, weights = loss_of(rig.twin, rig.inputs), trained(rig.twin)
        first = torch.autograd.grad(loss, weights[:1], retain_graph=True)
        assert_same_bits(torch.autograd.grad(loss, weights)[:1], first)
        assert frames and not any(frame() for frame in frames)
    finally:
        gc.enable()


def test_the_forward_pass_keeps_no_activation(device, frames):
    rig, seen = checkpointed(device), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(*args, **kwargs):
        y = attend(*args, **kwargs)
        seen.append(weakref.ref(y.untyped_storage()))
        return y

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", noting):
        loss = loss_of(rig.twin, rig.inputs)
    assert loss.requires_grad and len(seen) == len(frames) > 0
    assert not any(storage() is not None for storage in seen)


def test_a_changed_input_raises(device, frames):
    rig = checkpointed(device)
    loss = loss_of(rig.twin, rig.inputs)
    with torch.no_grad():
        frames[0]()._args[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_that_has_changed_before_its_backward_pass_raises(device, frames):
    rig = checkpointed(device)
    loss = loss_of(rig.twin, rig.inputs)
    rig.twin.single_transformer_blocks[0].attn.to_out.enable_adapters(False)
    with pytest.raises(pytorchs.CheckpointError, match="saves other tensors"):
        loss.backward()
    assert frames


@pytest.mark.parametrize("cause", ["a replaced checkpoint", "hooks on saved tensors", "unpatch"])
def test_pytorchs_own_runs_where_a_user_may_count_on_it(device, frames, cause, monkeypatch):
    rig = checkpointed(device)
    default = rig.twin._gradient_checkpointing_func
    assert_same_step(rig, BF16)
    assert frames
    frames.clear()
    if cause == "a replaced checkpoint":
        monkeypatch.setattr(pytorchs, "checkpoint", mock.Mock(side_effect=pytorchs.checkpoint))
        assert_same_step(rig, BF16)
    elif cause == "unpatch":
        assert unpatch(rig.twin)._gradient_checkpointing_func is default
    else:
        with torch.autograd.graph.save_on_cpu():
            assert_same_step(rig, BF16)
    assert not frames


def test_two_forward_passes_with_other_hooks_share_a_backward_pass(device, frames):
    rig, found = checkpointed(device), []
    for model in (rig.stock, rig.twin):
        first = loss_of(model, rig.inputs)
        with model.transformer_blocks[0].norm1.register_forward_hook(lambda *_: None):
            second = loss_of(model, rig.inputs)
        found.append(torch.autograd.grad(first * second, trained(model), materialize_grads=True))
    assert_same_bits(*found)
    assert frames
