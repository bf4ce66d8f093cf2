"""Changes to a warm model's modules that only unusual code makes."""

import copy

import pytest
import torch
from torch import nn

from ditfuse.patching.forwards import MARK
from ditfuse.patching.patcher import patch
from ditfuse.runtime.choice import backend
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.rig import Rig, tensors_of
from tests.support.bits import as_on_gpu, assert_same_bits, differs


def part(name, device):
    """The model, and a function that calls it."""
    if name in SAMPLES:
        rig = Rig(SAMPLES[name].small(), device)
        return rig.stock, lambda model: model(**rig.inputs)
    if name in TEXT_ENCODERS:
        sample = TEXT_ENCODERS[name].small()
        inputs = sample.inputs(6, device)
        return sample.model(torch.bfloat16, device), lambda model: dict(model(**inputs))
    sample = AUTOENCODERS[name].small()
    latents = noise(sample.latent_shape, torch.bfloat16, device)
    return sample.model(torch.bfloat16, device), lambda model: model.decode(latents).sample


def with_attributes_that_hide_the_weights(model):
    for module in model.modules():
        if (weight := module._parameters.get("weight")) is not None:
            object.__setattr__(module, "weight", weight.detach() * 1.25)


def without(*classes):
    def change(model):
        for name, module in [*model.named_modules()]:
            keeps_its_shape = not isinstance(module, nn.Conv2d) or (
                module.in_channels == module.out_channels and name.endswith("conv1")
            )
            if type(module) in classes and keeps_its_shape:
                model.set_submodule(name, nn.Identity())

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, with_attributes_that_hide_the_weights) for name in ("flux2", "kl", "t5", "qwen3")),
        # The stream's layout then reaches the linears.
        *((name, without(nn.LayerNorm)) for name in ("hunyuan-video", "hunyuan-video15")),
        # The branch of a resnet is then its input, which must not be written to.
        ("sdxl", without(nn.GroupNorm, nn.SiLU, nn.Conv2d)),
    ],
)
def test_the_next_call_has_stocks_bits(device, name, change):
    stock, call = part(name, device)
    twin = patch(copy.deepcopy(stock))
    with torch.no_grad(), backend("auto" if device == "cuda" else "torch"), as_on_gpu():
        before = tensors_of(call(twin))[0]
        assert not name.startswith("hunyuan") or vars(twin)[MARK].dense_streams
        change(stock), change(twin)
        got, due = (tensors_of(call(model)) for model in (twin, stock))
    assert_same_bits(got, due)
    assert differs(got[0], before)
