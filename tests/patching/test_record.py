"""A block's record vouches for its modules, and any change to them is seen by the next call."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict
from types import MethodType

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from torch import nn

from ditfuse.offloading import gates
from ditfuse.patching import record
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.record import RECORD, direct
from ditfuse.runtime.choice import backend
from tests.support.bits import assert_same_bits

pytestmark = pytest.mark.cpu_only("it runs no kernel")


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def doubled(module, arguments, y):
    return 2 * y


def doubled_linear(module, x):
    return 2 * nn.functional.linear(x, module.weight, module.bias)


def in_the_place_of_an_attribute(block):
    del block.attn1.to_v.in_features
    block.attn1.to_v.forward = MethodType(doubled_linear, block.attn1.to_v)


def as_a_plain_attribute(block):
    weight = 2 * block.attn1.to_v.weight.detach()
    del block.attn1.to_v.weight
    block.attn1.to_v.weight = weight


def by_a_hook_in_mid_call(block):
    def hook(module, arguments):
        block.ff.net[2].forward = MethodType(doubled_linear, block.ff.net[2])

    block.norm1.register_forward_pre_hook(hook)


CHANGES = {
    "a hook": lambda b: b.ff.net[2].register_forward_hook(doubled),
    "hooks put back": lambda b: setattr(b.norm1, "_forward_hooks", OrderedDict({-1: doubled})),
    "a forward": in_the_place_of_an_attribute,
    "a compiled call": lambda b: setattr(b.attn1.to_v, "_compiled_call_impl", torch.sin),
    "a class": lambda b: setattr(b.attn1.to_v, "__class__", Doubling),
    "a child": lambda b: b.attn1._modules.update(to_v=nn.Identity()),
    "a child behind an attribute": lambda b: vars(b.attn1).update(to_v=nn.Identity()),
    "all children": lambda b: setattr(b.ff.net, "_modules", {"0": nn.Identity()}),
    "a child more": lambda b: b.ff.net.append(nn.Tanh()),
    "a child less": lambda b: b.ff.net.__delitem__(slice(0, 3)),
    "a parameter": lambda b: b.norm2._parameters.update(bias=torch.ones(32)),
    "no parameter": as_a_plain_attribute,
    "an attribute": lambda b: setattr(b.norm3, "eps", 1.0),
    "training": lambda b: b.train(),
    "a processor": lambda b: b.attn2.set_processor(AttnProcessor()),
    "a sibling's hook": by_a_hook_in_mid_call,
}


class Blocks:
    def __init__(self):
        self.stock = BasicTransformerBlock(32, 2, 16, 0.5, 32).eval().requires_grad_(False)
        self.ours, self.x = patch(copy.deepcopy(self.stock)), torch.randn(2, 5, 32)
        self.first = self.same_result()
        assert direct(self.ours) is not self.ours

    def same_result(self):
        results = []
        for block in (self.ours, self.stock):
            torch.manual_seed(0)
            with backend("torch"):
                results.append(block(self.x, encoder_hidden_states=self.x))
        assert_same_bits(*results)
        return results[0]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_seen(change):
    blocks = Blocks()
    CHANGES[change](blocks.ours), CHANGES[change](blocks.stock)
    assert not torch.equal(blocks.same_result(), blocks.first)


@pytest.mark.filterwarnings("ignore:ditfuse leaves")
@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (nn.Linear, "forward"),
        (nn.Linear, "__call__"),
        (nn.Module, "_call_impl"),
        (AttnProcessor2_0, "__call__"),
    ],
)
def test_a_change_to_a_class_is_seen_and_its_code_gets_real_modules(cls, name, monkeypatch):
    blocks, usual, seen = Blocks(), getattr(cls, name), set()

    def changed(self, *args, **kwargs):
        seen.update(own for own in (self, args[0]) if isinstance(own, nn.Module))
        return 0.5 * usual(self, *args, **kwargs)

    monkeypatch.setattr(cls, name, changed)
    assert not torch.equal(blocks.same_result(), blocks.first)
    assert seen <= {*blocks.ours.modules(), *blocks.stock.modules()}


def test_a_hook_on_all_modules_is_seen():
    blocks = Blocks()
    with nn.modules.module.register_module_forward_hook(doubled):
        assert not torch.equal(blocks.same_result(), blocks.first)


def test_offloadings_gate_around_some_calls_needs_no_new_record(monkeypatch):
    blocks = Blocks()
    monkeypatch.setattr(record, "_Survey", None)
    with gates.around([blocks.ours], lambda _, call, *args, **kwargs: call(*args, **kwargs)):
        blocks.same_result()
    blocks.same_result()
    assert direct(blocks.ours) is not blocks.ours


def test_it_is_made_once_and_serves_again_when_a_hook_has_gone(monkeypatch):
    blocks = Blocks()
    monkeypatch.setattr(record, "_Survey", None)
    with blocks.ours.norm1.register_forward_hook(doubled):
        assert direct(blocks.ours) is blocks.ours
    blocks.same_result()
    assert direct(blocks.ours) is not blocks.ours


@pytest.mark.parametrize("what", ["block", "child", "weight"])
def test_it_keeps_no_weight_alive(what):
    blocks = Blocks()
    weight = weakref.ref(blocks.ours.attn1.to_q.weight)
    gc.disable()
    try:
        if what == "block":
            del blocks.ours
        elif what == "child":
            blocks.ours.attn1._modules["to_q"] = nn.Identity()
        else:
            blocks.ours.attn1.to_q.weight = None
        assert weight() is None
    finally:
        gc.enable()


def test_copies_make_their_own_and_unpatch_leaves_none():
    blocks = Blocks()
    assert b"record" not in pickle.dumps(blocks.ours).replace(RECORD.encode(), b"")
    for make in (copy.copy, copy.deepcopy):
        twin = make(blocks.ours)
        assert vars(direct(twin)) is vars(twin) is not vars(direct(blocks.ours))
    assert not any(RECORD in vars(module) for module in unpatch(blocks.ours).modules())
