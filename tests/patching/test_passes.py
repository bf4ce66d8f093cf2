"""What a trainer may do before, between and around the two passes, if a stock model allows it."""

import copy

import pytest
import torch

from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.training import trained
from tests.models.rig import Rig, tensors_of
from tests.models.training import loss_of, training, with_lora
from tests.support.bits import assert_same_bits

pytestmark = pytest.mark.without_a_gpu


def gradients(loss, model):
    return torch.autograd.grad(loss, trained(model), materialize_grads=True)


def prompts_from_inference_mode(model, inputs):
    with torch.inference_mode():
        text = inputs["encoder_hidden_states"].clone()
    return gradients(loss_of(model, inputs | {"encoder_hidden_states": text}), model)


def inputs_overwritten(model, inputs):
    loss = loss_of(model, inputs := copy.deepcopy(inputs))
    for x in tensors_of(inputs):
        x.zero_()
    return gradients(loss, model)


def backward_under_another_autocast(model, inputs):
    loss = loss_of(model, inputs)
    with torch.autocast(loss.device.type, torch.float16):
        return gradients(loss, model)


def backward_in_inference_mode(model, inputs):
    loss = loss_of(model, inputs)
    with torch.inference_mode():
        return gradients(loss, model)


def a_reference_without_adapters_between(model, inputs):
    """As in DPO."""
    loss, layers = loss_of(model, inputs), [m for m in model.modules() if hasattr(m, "lora_A")]
    for layer in layers:
        layer.enable_adapters(False)
    with torch.no_grad():
        reference = loss_of(model, inputs)
    for layer in layers:
        layer.enable_adapters(True)
    return gradients((loss - reference) ** 2, model)


@pytest.mark.parametrize(
    ("family", "lora", "passes"),
    [
        # A UNet's LoRAs read the prompts themselves: in one node, or with a bias in several.
        ("sdxl", {}, prompts_from_inference_mode),
        ("sdxl", {}, inputs_overwritten),
        ("sdxl", {"lora_bias": True}, prompts_from_inference_mode),
        ("sdxl", {"lora_bias": True}, inputs_overwritten),
        ("flux2", {}, backward_under_another_autocast),
        ("flux2", {}, backward_in_inference_mode),
        ("flux2", {}, a_reference_without_adapters_between),
    ],
)
def test_the_gradients_are_stocks(device, family, lora, passes):
    rig = Rig(SAMPLES[family].small(), device)
    rig.enable(lambda model: with_lora(model, **lora), "after")
    with training(), backend("auto" if device == "cuda" else "torch"), counting() as tally:
        due, got = (passes(model, rig.inputs) for model in (rig.stock, rig.twin))
    assert_same_bits(got, due)
    assert any(own.any() for own in got) and tally.fused + tally.fallback
