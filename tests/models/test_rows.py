"""Small blocks, which keep their tokens as rows."""

import copy
from unittest import mock

import pytest
import torch

from ditfuse.models.parts import norms, rows
from ditfuse.patching.patcher import patch
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import Step
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.relatives import RELATIVES
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.rig import Rig, tensors_of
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
    with torch.autocast(device, torch.float16, autocast):
        assert_same_bits(tensors_of(twin(**inputs)), tensors_of(stock(**inputs)))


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


@each_case
@pytest.mark.parametrize(("name", "attention"), [("clip", "sdpa"), ("clip-g", "eager")])
def test_clip(device, in_rows, name, attention, dtype, batch, autocast):
    sample = TEXT_ENCODERS[name].small()
    stock = sample.model(dtype, device)
    stock.set_attn_implementation(attention)
    options = {"output_attentions" if attention == "eager" else "output_hidden_states": True}
    inputs = sample.inputs(7, device, batch) | options
    twin = patch(copy.deepcopy(stock))
    with mock.patch.object(rows, "projected", side_effect=rows.projected) as without_transformers:
        assert_same(stock, twin, inputs, autocast)
        assert_same(stock, twin, {"input_ids": inputs["input_ids"]}, autocast)
    assert (in_rows.call_count, without_transformers.call_count) == (4, 4 * (attention == "sdpa"))
