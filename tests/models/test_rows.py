"""Small blocks, which keep their tokens as rows."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from ditfuse.models.parts import norms, rows
from ditfuse.models.text import clip
from ditfuse.patching.patcher import patch
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import Step
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.relatives import RELATIVES
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from ditfuse.samples.weights import seeded
from tests.models.rig import Rig, assert_same_attention_calls, tensors_of
from tests.support.bits import assert_same_bits
from tests.support.cuda_autocast import with_cudas_lists


@pytest.fixture
def in_rows(monkeypatch):
    """It is called for each attention that has taken rows. Sizes count as they do on a GPU."""
    monkeypatch.setattr(norms, "current_step", lambda: Step("auto"))
    monkeypatch.setattr(rows, "by_head", spy := mock.Mock(side_effect=rows.by_head))
    route = backend("auto" if torch.cuda.is_available() else "torch")
    with torch.no_grad(), route, with_cudas_lists():
        yield spy


def assert_same(stock, twin, inputs, autocast=False):
    device = tensors_of(inputs)[0].device.type
    results = []
    for model in (twin, stock):
        torch.manual_seed(0)  # For dropout.
        with torch.autocast(device, torch.float16, autocast):
            results.append(tensors_of(model(**inputs)))
    assert_same_bits(*results)


CASES = [(torch.bfloat16, 1, False), (torch.float32, 3, False), (torch.float32, 2, True)]
each_case = pytest.mark.parametrize(("dtype", "batch", "autocast"), CASES)


@each_case
@pytest.mark.parametrize("name", ["sdxl", "sd1.5"])
def test_a_unet(device, in_rows, name, dtype, batch, autocast):
    rig = Rig((SAMPLES | RELATIVES)[name].small(), device, dtype, batch)
    assert_same(rig.stock, patch(rig.twin), rig.inputs, autocast)
    assert in_rows.call_count == sum(hasattr(own, "to_q") for own in rig.twin.modules())


def test_a_module_that_mixes_tokens_is_given_tokens(device, in_rows):
    def mix(model):
        for module in [*model.modules()]:
            if hasattr(module, "ff"):
                module.ff.net.append(torch.nn.Softmax(1))

    rig = Rig(SAMPLES["sdxl"].small(), device)
    rig.enable(mix, "after")
    assert_same(rig.stock, rig.twin, rig.inputs)
    assert not in_rows.called


@pytest.fixture
def layer_calls(monkeypatch):
    """It is called for each layer of CLIP that its encoder's recipe has not done."""
    monkeypatch.setattr(clip.layer, "fused", spy := mock.Mock(side_effect=clip.layer.fused))
    return spy


def clips(device, dtype=torch.bfloat16, name="clip"):
    stock = TEXT_ENCODERS[name].small().model(dtype, device)
    return stock, patch(copy.deepcopy(stock))


def encoder_of(model):
    return next(own for own in model.modules() if type(own) is clip.encoder.stock_class)


@pytest.mark.smoke
@each_case
@pytest.mark.parametrize("name", ["clip", "clip-g"])
def test_clip(device, in_rows, layer_calls, name, dtype, batch, autocast):
    models, inputs = clips(device, dtype, name), TEXT_ENCODERS[name].inputs(7, device, batch)
    assert_same(*models, {"input_ids": inputs["input_ids"]}, autocast)
    assert_same(*models, inputs | {"output_hidden_states": True}, autocast)
    assert_same(*models, {"input_ids": inputs["input_ids"][:, :1]}, autocast)
    assert (in_rows.call_count, layer_calls.call_count) == (6, 0)


def test_a_replaced_attention_function_is_called_as_stock_calls_it(device, in_rows):
    rig = Rig(SAMPLES["sdxl"].small(), device)
    assert_same_attention_calls(rig.stock, patch(rig.twin), rig.inputs)
    before = in_rows.call_count
    assert_same_attention_calls(*clips(device), TEXT_ENCODERS["clip"].inputs(7, device))
    assert in_rows.call_count > before > 0


@each_case
def test_clip_with_eager_attention_keeps_its_tokens(device, in_rows, dtype, batch, autocast):
    models, inputs = clips(device, dtype, "clip-g"), TEXT_ENCODERS["clip"].inputs(7, device, batch)
    for model in models:
        model.set_attn_implementation("eager")
    assert_same(*models, inputs | {"output_attentions": True}, autocast)
    assert_same(*models, {"input_ids": inputs["input_ids"]}, autocast)
    assert not in_rows.called


def test_clip_for_pictures(device, in_rows, layer_calls):
    config = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=96, num_attention_heads=2, num_hidden_layers=2
    )
    stock = seeded(lambda: transformers.CLIPVisionModel(config), torch.bfloat16, device)
    pixels = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(device)
    inputs = {"pixel_values": pixels, "output_hidden_states": True}
    assert_same(stock, patch(copy.deepcopy(stock)), inputs)
    assert (in_rows.call_count, layer_calls.call_count) == (2, 0)


def _with_a_hook(encoder):
    encoder.layers[0].register_forward_hook(lambda module, args, y: y * 0.5)


def _without_its_last_layer(encoder):
    encoder.layers = encoder.layers[:-1]


def _with_eager_attention_in_one_layer(encoder):
    attention = encoder.layers[1].self_attn
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation = "eager"


def _with_dropout_in_one_layer(encoder):
    encoder.layers[1].self_attn.train().dropout = 0.5


def _set_to_checkpoint(encoder):
    encoder.layers[0].gradient_checkpointing = True


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("change", "layers_in_rows", "layers_called"),
    [
        (_with_a_hook, 2, 2),
        (_without_its_last_layer, 1, 0),
        (_with_eager_attention_in_one_layer, 1, 2),
        (_with_dropout_in_one_layer, 1, 2),
        (_set_to_checkpoint, 2, 2),
    ],
)
def test_a_change_to_clip_is_seen_by_its_next_call(
    device, in_rows, layer_calls, change, layers_in_rows, layers_called
):
    models = clips(device)
    inputs = TEXT_ENCODERS["clip"].inputs(7, device) | {"output_hidden_states": True}
    assert_same(*models, inputs)
    in_rows.reset_mock()
    for model in models:
        change(encoder_of(model))
    assert_same(*models, inputs)
    assert (in_rows.call_count, layer_calls.call_count) == (layers_in_rows, layers_called)
