"""Trained weights on real prompts. Unlike seeded ones, they give a few huge activations."""

import copy

import pytest
import torch
from transformers import AutoTokenizer, LlamaModel, T5EncoderModel

from ditfuse.models.text import decoder, t5  # noqa: F401  They tie this file to its recipes.
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from tests.models.text.contract import assert_same
from tests.support.pretrained import downloaded

pytestmark = pytest.mark.long

PROMPTS = ["a fox in the snow, oil on canvas", "a cat"]


def compare(cls, name, device, dtype, **config):
    folder = downloaded(name)
    stock = cls.from_pretrained(folder, dtype=dtype, **config).to(device)
    inputs = AutoTokenizer.from_pretrained(folder)(PROMPTS, padding=True, return_tensors="pt")
    twin = patch(copy.deepcopy(stock))
    assert_same(stock, twin, **inputs.to(device))
    assert report(twin).reasons == {}


def test_t5(device, dtype):
    """Its stream outgrows fp16, so transformers then keeps some of its weights in fp32."""
    compare(T5EncoderModel, "google/flan-t5-small", device, dtype)


def test_a_llama(device):
    """Its first 13 layers, since the huge activations start in the twelfth."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    compare(LlamaModel, name, device, torch.bfloat16, num_hidden_layers=13, use_cache=False)
