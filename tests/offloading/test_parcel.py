"""The life of a weight: nothing that is done to it is lost, wherever it lies then."""

import copy
import gc
import io
import math
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

from ditfuse.offloading import host, link
from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching.patcher import offload, unpatch
from tests.offloading.toy import Block, Toy, Twins
from tests.support.bits import assert_same_bits
from tests.support.interrupts import is_interrupted

STRIDE = int(os.environ.get("STRIDE", "53"))
"""Every so many lines of a call are interrupted."""

pytestmark = pytest.mark.usefixtures("keep")


def each(change):
    return lambda model: [change(block) for block in model.blocks]


def like(tensor):
    return (torch.randn(tensor.shape) / 10).to(tensor)


def tie(model):
    model.blocks[2].up.weight = model.blocks[5].up.weight
    model.blocks[3].down.bias.data = model.last.bias.data = model.last.bias.data.to(
        model.blocks[3].down.bias.device
    )
    model.blocks[6] = model.blocks[4]


CHANGES = {
    "an edit through data": each(lambda b: b.up.weight.data.mul_(0.5)),
    "one sign": each(lambda b: b.down.weight.data[3, 3].neg_()),
    "two rows swapped": each(lambda b: b.up.weight.data[:2].copy_(b.up.weight.data[:2].flip(0))),
    "new data": each(lambda b: setattr(b.up.weight, "data", like(b.up.weight))),
    "transposed data": each(lambda b: setattr(b.up.weight, "data", b.down.weight.data.clone().t())),
    "a new parameter": each(lambda b: setattr(b.up, "bias", nn.Parameter(like(b.up.bias), False))),
    "a new buffer": each(lambda b: setattr(b, "gain", like(b.gain))),
    "no bias": each(lambda b: setattr(b.up, "bias", None)),
    "load_state_dict": lambda model: model.load_state_dict(Toy().state_dict()),
    "a new dtype": lambda model: model.to(torch.bfloat16),
    "a block more": lambda model: model.blocks.insert(
        3, Block(96).requires_grad_(False).to(model.first.weight.device)
    ),
    "a block less": lambda model: model.blocks.pop(4),
}


@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "staged"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_survives_at_home_on_the_device_and_in_between(
    device, change, pinned, keep, monkeypatch
):
    monkeypatch.setattr(host, "PINNED_SHARE", 0.75 * pinned)
    monkeypatch.setattr(link, "STAGE_BYTES", 10_000)
    twins = Twins(device)
    assert (host.pinned_bytes() > 0) == pinned
    for calls in (0, 3):
        twins.assert_same(calls)
        twins.both(CHANGES[change])
        twins.assert_same(0), twins.assert_same()
    twins.both(CHANGES[change])
    keep(0)
    tenancy_of(twins.ours).budget.plan_anew()
    twins.assert_same()
    twins.assert_same_weights(unpatch(twins.ours))
    assert {weight.device.type for weight in twins.ours.state_dict().values()} == {"cpu"}


IN_A_FORWARD = {
    "in place": lambda b: b.up.weight.data.mul_(0.9),
    "new data": lambda b: setattr(b.up.weight, "data", b.up.weight.data * 0.9),
    "a new buffer": lambda b: setattr(b, "gain", b.gain * 0.9),
    "a new view": lambda b: setattr(b.down, "bias", nn.Parameter(b.norm.weight.data[:], False)),
}


@pytest.mark.parametrize("change", IN_A_FORWARD)
def test_what_a_forward_does_to_its_own_weights_survives(device, change):
    def hook(block, arguments):
        IN_A_FORWARD[change](block)

    twins = Twins(device, each(lambda block: block.register_forward_pre_hook(hook)))
    twins.assert_same(3), twins.assert_same(order=[1, 1, 2, 1, 3, 3])
    twins.assert_same_weights(unpatch(twins.ours))


EDITS = {
    "through data": lambda b: b.up.weight.data.mul_(0.5),
    "in place": lambda b: b.up.weight.mul_(0.5),
    "a buffer's item": lambda b: b.gain.data.__setitem__(3, 0.25 * b.gain[3]),
    "in a list": lambda b: torch._foreach_mul_([b.up.weight, b.up.bias], 0.5),
}


@pytest.fixture
def quick_link(device, uploads, monkeypatch):
    """Each upload has read its weights before any other code can edit them."""
    kind = type(link.link_to(torch.device(device)))
    upload = kind.upload

    def at_once(own, copies):
        event = upload(own, copies)
        own.finish_uploads()
        return event

    monkeypatch.setattr(kind, "upload", at_once)


@pytest.mark.parametrize("change", EDITS)
@pytest.mark.parametrize("way", ["a hook", "a wrapped forward", "a block's hook"])
def test_weights_that_are_edited_while_others_are_on_their_way(device, quick_link, way, change):
    def prepare(model):
        def edit(*_):
            each(EDITS[change])(model)

        if way == "a hook":
            model.register_forward_pre_hook(edit)
        elif way == "a block's hook":
            model.blocks[1].register_forward_hook(edit)
        else:
            model.forward = lambda x: edit() or Toy.forward(model, x)

    Twins(device, prepare).assert_same(4)


def between_steps(twins):
    """As in a pipeline's loop: the first streamed block is on its way for the next call."""
    tenant = tenancy_of(twins.ours).tenant
    twins.assert_same(3)
    tenant.last_run = math.inf
    twins.ours(twins.x)
    first = next(own for own in tenant.cargo.blocks.values() if own not in tenant.cargo.resident)
    assert first.image is not None
    return twins


@pytest.mark.parametrize("change", CHANGES | EDITS)
def test_a_change_between_steps_survives(device, quick_link, change):
    twins = between_steps(Twins(device))
    twins.both(CHANGES.get(change) or each(EDITS[change]))
    twins.assert_same()


def test_a_view_that_is_kept_between_steps_still_edits_its_weight(device, quick_link):
    twins = between_steps(Twins(device))
    views = [own.data for model in (twins.stock, twins.ours) for own in model.parameters()]
    for _ in range(2):
        twins.ours(twins.x)
        torch._foreach_mul_(views, 0.5)
        twins.assert_same(1)


def test_a_look_at_weights_on_their_way_costs_no_upload_and_leaves_no_trace(device, uploads):
    twins = Twins(device)
    twins.assert_same(3), uploads.clear(), twins.assert_same(1)
    usual, facts = len(uploads), set()

    def look(*_):
        facts.update((w.dtype, w.shape, w.requires_grad) for w in twins.ours.parameters())

    twins.ours.blocks[0].register_forward_hook(look)
    twins.assert_same(1), uploads.clear(), twins.assert_same(1)
    assert facts and len(uploads) == usual > 0
    twins.assert_same(1, order=[0, 1])  # The next blocks have been sent in vain.
    assert set(map(type, twins.ours.parameters())) == {nn.Parameter}
    assert set(map(type, twins.ours.buffers())) == {torch.Tensor}


@pytest.mark.parametrize("lasts", [False, True], ids=["for a call", "for good"])
def test_a_view_of_a_weight_outlives_its_blocks_call(device, lasts):
    def prepare(model):
        def keep(block, arguments):
            model.views.setdefault(id(block), block.up.weight[1])

        def use(last, arguments):
            views, model.views = model.views, model.views if lasts else {}
            return arguments[0] + sum(views.values())

        model.views = {}
        each(lambda block: block.register_forward_pre_hook(keep))(model)
        model.last.register_forward_pre_hook(use)

    Twins(device, prepare).assert_same(3)


def test_data_that_is_put_aside_and_back_keeps_its_values(device):
    twins, aside = Twins(device), {}
    twins.assert_same()

    def swap(block):
        aside[block], block.up.weight.data = block.up.weight.data, like(block.up.weight)

    twins.both(each(swap)), twins.assert_same()
    twins.both(each(lambda block: setattr(block.up.weight, "data", aside[block])))
    twins.assert_same()


@pytest.mark.parametrize("when", ["before", "after"])
def test_tied_weights_stay_tied(device, when):
    twins = Twins(device, tie) if when == "before" else Twins(device)
    twins.assert_same(3)
    twins.both(CHANGES["an edit through data"] if when == "after" else id), twins.both(tie)
    twins.assert_same()
    twins.both(lambda model: (model.blocks[5].up.weight.data.neg_(), model.last.bias.data.add_(1)))
    twins.assert_same()


@pytest.mark.parametrize("order", [[], [7, 3, 1], [1, 2, 2, 1, 5, 5, 0], [*range(7, -1, -1)]])
def test_blocks_in_any_order(device, order):
    twins = Twins(device)
    twins.assert_same(), twins.assert_same(order=order), twins.assert_same()


def test_parts_can_be_called_on_their_own(device):
    twins = Twins(device)
    for part in ("first", "blocks.0.up", "blocks.3", "blocks.7"):
        got, due = (m.get_submodule(part)(twins.x) for m in (twins.ours, twins.stock))
        assert_same_bits(got, due)


def test_a_warm_call_uploads_only_the_streamed_blocks_and_writes_nothing_back(device, uploads):
    twins = Twins(device)
    twins.assert_same(3)
    cargo = tenancy_of(twins.ours).tenant.cargo
    buffers = [home.pinned.bytes for own in cargo.parcels for home in own.homes]
    versions = [buffer._version for buffer in buffers]
    uploads.clear()
    twins.assert_same(1)
    assert uploads == [own.nbytes for own in cargo.blocks.values() if own not in cargo.resident]
    assert len(uploads) == 5 and len(cargo.slots) == 2
    cargo.keep(False, ())
    assert [buffer._version for buffer in buffers] == versions


def test_small_blocks_share_a_slot(device, keep, uploads):
    def widen_one(model):
        model.blocks[4].register_buffer("ballast", model.first.weight.new_ones(96, 6 * 96))

    keep(0)
    twins, ahead = Twins(device, widen_one), []
    twins.assert_same(3)
    twins.ours.first.register_forward_hook(lambda *_: ahead.append(len(uploads)))
    uploads.clear()
    twins.assert_same(1)
    assert ahead == [3] and len(uploads) == 7
    assert len(tenancy_of(twins.ours).tenant.cargo.slots) == 2


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    assert len(file.getvalue()) < 1.2 * sum(own.nbytes for own in state.values())
    return torch.load(io.BytesIO(file.getvalue()))


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: saved_and_loaded(model.state_dict()),
    "safetensors": lambda m: safetensors.torch.load(safetensors.torch.save(m.state_dict())),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_present_values_and_nothing_of_ours(device, way):
    twins = between_steps(Twins(device))
    twins.both(CHANGES["an edit through data"])
    twins.assert_same_weights(copied := COPIES[way](twins.ours))
    if isinstance(copied, nn.Module):
        names = [[sorted(vars(own)) for own in m.modules()] for m in (copied, twins.stock)]
        assert names[0] == names[1]
        assert_same_bits(copied.to(device)(twins.x), twins.stock(twins.x))
    twins.assert_same()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, torch.OutOfMemoryError])
def test_the_call_after_an_error_in_a_block_is_right(device, error):
    def fail(*arguments):
        raise error

    twins = Twins(device)
    for place in (0, 3, 4, 7):
        with twins.ours.blocks[place].down.register_forward_hook(fail), pytest.raises(error):
            twins.ours(twins.x)
        twins.assert_same()


def test_ctrl_c_at_any_line_loses_nothing(device):
    twins, line, interrupted = between_steps(Twins(device)), 0, True
    while interrupted:
        twins.assert_same(1)
        twins.both(each(lambda block: block.up.weight.data.neg_()))
        tenancy = tenancy_of(twins.ours)
        tenancy.budget.forget(tenancy.tenant)
        with torch.no_grad():  # It also restores the mode, which an interrupt may leave changed.
            line += STRIDE
            interrupted = is_interrupted(lambda: twins.ours(twins.x), "ditfuse/offloading", line)
        twins.assert_same(0)
    assert line > 2000
    assert device == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()


def test_two_threads(device):
    twins = Twins(device)
    inputs = [twins.x[: 1 + number % 3] * number for number in range(12)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(twins.ours, inputs))
    assert_same_bits(results, [*map(twins.stock, inputs)])


def test_inference_mode_leaves_ordinary_weights(device):
    twins = Twins(device)
    with torch.inference_mode():
        twins.assert_same()
    twins.both(each(lambda block: block.up.weight.mul_(0.5)))
    twins.assert_same()


@pytest.mark.parametrize("end", ["unpatch", "del"])
def test_its_end_gives_the_memory_back_without_the_garbage_collector(device, end):
    model = offload(Toy().requires_grad_(False), memory="4GiB")
    for _ in range(3):
        model(torch.ones(96, device=device))
        tenancy_of(model).tenant.last_run = math.inf  # Each later call leaves an upload under way.
    cargo = tenancy_of(model).tenant.cargo
    buffers = [
        weakref.ref(own.untyped_storage()) for own in (*cargo.slots, cargo.trunk.image.buffer)
    ]
    assert model.blocks[1].up.weight.is_pinned() == (device == "cuda") and host.pinned_bytes()
    gc.disable()
    try:
        del cargo
        model = unpatch(model) if end == "unpatch" else None
        assert host.pinned_bytes() == 0 and [buffer() for buffer in buffers] == [None] * 3
    finally:
        gc.enable()
    if model:
        assert not model.blocks[1].up.weight.is_pinned()
        assert [*map(sorted, map(vars, model.modules()))] == [
            *map(sorted, map(vars, Toy().modules()))
        ]
