"""The offloading of whole models that accelerate and diffusers do, under `patch`."""

import gc
from unittest.mock import Mock

import accelerate
import diffusers
import pytest
import torch
from accelerate.hooks import CpuOffload, ModelHook, add_hook_to_module, remove_hook_from_module

from ditfuse.offloading import host, whole
from ditfuse.offloading.cargo import Cargo
from ditfuse.patching.forwards import is_ours
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.samples import linears
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.offloading.pair import Pair
from tests.offloading.test_tenancy import WEIGHTS
from tests.support.bits import assert_same_bits
from tests.support.pipeline import draw, tiny_pipeline

pytestmark = pytest.mark.usefixtures("uploads", "recipes")


class Hooked(Pair):
    """A resident stock model, and a patched one that a hook moves."""

    def __init__(self, sample, device, prepare=lambda model: None):
        self.stock, self.ours = (sample.model(torch.bfloat16, device) for _ in range(2))
        if hasattr(sample, "grid"):
            self.inputs = sample.inputs(self.stock, torch.bfloat16, device)
        else:
            self.inputs = sample.inputs(5, device) | {"output_hidden_states": True}
        self.both(prepare)
        where = torch.device("cuda:0") if device == "cuda" else "cpu"
        _, self.hook = accelerate.cpu_offload_with_hook(patch(self.ours), where)

    def assert_same(self, calls=2):
        for _ in range(calls):
            self.assert_same_output(self.inputs)

    @property
    def cargo(self):
        return whole.mover_of(self.ours).cargo


@pytest.fixture
def overlapped(monkeypatch):
    """For each call that began while uploads were still under way, how many."""
    counts, running = [], Cargo.running

    def counted(cargo):
        if waiting := sum(own.image.checksum is None for own in cargo.parcels):
            counts.append(waiting)
        return running(cargo)

    monkeypatch.setattr(Cargo, "running", counted)
    return counts


_MODELS = {name: own for name, own in SAMPLES.items() if hasattr(diffusers, own.class_name)}
_MODELS = {
    name: own.small() if name == "sdxl" else own.small().shallow(3) for name, own in _MODELS.items()
}
_MODELS |= {name: own.small() for name, own in TEXT_ENCODERS.items()}


@pytest.mark.parametrize("name", _MODELS)
def test_no_known_model_reads_a_block_before_it_has_arrived(name, device, overlapped):
    hooked = Hooked(_MODELS[name], device)
    for _ in range(2):
        hooked.assert_same(1)
        hooked.hook.offload()
    assert overlapped == [len(hooked.cargo.parcels)] * 2 and hooked.cargo.blocks


def test_with_unknown_code_all_weights_arrive_first(device, overlapped):
    def peek(model):
        last = model.single_transformer_blocks[-1].attn.to_out
        model.x_embedder.register_forward_hook(lambda _, x, y: y * (1 + last.weight[0, 0]))

    Hooked(_MODELS["flux2"], device, peek).assert_same()
    assert overlapped == []


def test_only_what_has_changed_is_copied_back_and_nothing_is_lost(device):
    def edit(model):
        model.transformer_blocks[1].attn.to_q.weight.data.neg_()

    hooked = Hooked(_MODELS["flux2"], device)
    hooked.assert_same()
    buffers = [own.homes[0].pinned.bytes for own in hooked.cargo.parcels]
    versions = [own._version for own in buffers]
    hooked.both(edit), hooked.hook.offload()
    assert sum(own._version != version for own, version in zip(buffers, versions)) == 1
    assert all(
        own.is_cpu and own.is_pinned() == (device == "cuda") for own in hooked.ours.parameters()
    )
    for change in (edit, lambda m: linears.with_loras(m, linears.block_linears(m), 1, rank=4)):
        for leave in (hooked.hook.offload, hooked.ours.cpu, lambda: None):
            hooked.assert_same(1), leave()
        hooked.both(change), hooked.hook.offload()
        hooked.assert_same()
    hooked.both(lambda model: model.half())
    hooked.hook.offload()
    assert_same_bits(*([own.cpu() for own in m.parameters()] for m in (hooked.ours, hooked.stock)))


def test_pytorchs_own_move_runs_only_if_it_has_work(device, monkeypatch):
    hooked, walks, apply = Hooked(_MODELS["flux2"], device), [], torch.nn.Module._apply
    hooked.assert_same()
    monkeypatch.setattr(torch.nn.Module, "_apply", lambda *a: walks.append(1) or apply(*a))
    hooked.hook.offload(), hooked.assert_same()
    assert not walks
    weight = hooked.ours.proj_out.weight
    weight.grad = torch.ones_like(weight)
    hooked.hook.offload()
    assert walks and weight.grad.is_cpu
    assert hooked.ours.to("cpu", torch.float16).dtype == torch.float16


@pytest.mark.parametrize("patched", [True, False], ids=["fused", "not fused"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_quantised_weights_take_no_more_room(kind, patched, device, monkeypatch):
    if kind == "FP8" and device == "cpu" and patched:
        pytest.skip("a CPU divides in another way than the recipe")
    hooked = Hooked(_MODELS["flux2"], device, WEIGHTS[kind])
    monkeypatch.setattr("ditfuse.runtime.choice.is_disabled", lambda: not patched)
    for _ in range(2):
        hooked.assert_same()
        assert {own.device.type for own in hooked.ours.parameters()} == {device}
        assert hooked.cargo.changed(hooked.ours) == []
        hooked.hook.offload()
        assert {own.device.type for own in hooked.ours.parameters()} == {"cpu"}
        assert hooked.cargo.held == 0 and hooked.cargo.changed(hooked.ours) == []


def test_an_interrupted_first_step_leaves_every_weight_readable(device, monkeypatch):
    hooked = Hooked(_MODELS["flux2"], device)
    with monkeypatch.context() as broken, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        broken.setattr(torch.nn.functional, "linear", Mock(side_effect=KeyboardInterrupt))
        hooked.ours(**hooked.inputs)
    assert_same_bits([*hooked.ours.parameters()], [*hooked.stock.parameters()])


@pytest.mark.parametrize("end", [unpatch, remove_hook_from_module, "del"])
def test_its_end_unpins(device, end):
    hooked = Hooked(_MODELS["flux2"], device)
    hooked.assert_same(1)
    assert host.pinned_bytes() > 0 and is_ours(CpuOffload.pre_forward)
    if end == "del":
        del hooked
        gc.collect()
    else:
        end(hooked.ours)
        hooked.assert_same(1)
        assert "_apply" not in vars(hooked.ours)
    assert host.pinned_bytes() == 0


def test_loading_a_lora_pins_nothing_twice(device):
    hooked, pipeline = Hooked(_MODELS["flux2"], device), tiny_pipeline()
    hooked.assert_same(1), hooked.hook.offload()
    homes, where = [own.homes[0] for own in hooked.cargo.parcels], hooked.hook.hook.execution_device
    pipeline.transformer = hooked.ours
    pipeline.enable_model_cpu_offload = lambda: accelerate.cpu_offload_with_hook(hooked.ours, where)
    name, width = "transformer.transformer_blocks.1.attn.to_q", hooked.ours.inner_dim
    state = {
        f"{name}.lora_A.weight": torch.randn(4, width),
        f"{name}.lora_B.weight": torch.randn(width, 4),
    }
    pipeline.load_lora_weights(dict(state)), hooked.stock.load_lora_adapter(dict(state))
    assert hooked.ours._hf_hook is not hooked.hook.hook
    hooked.assert_same()
    assert [own.homes[0] for own in hooked.cargo.parcels] == homes


def _where(pipeline):
    return [own.device.type for own in (pipeline.text_encoder, pipeline.transformer, pipeline.vae)]


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["before", "after"])
def test_a_pipeline_moves_as_stock_does(device, order, uploads):
    stock, ours, seen = tiny_pipeline(), tiny_pipeline(), []
    if order == "after":
        patch(ours)
    for pipeline in (stock, ours):
        pipeline.enable_model_cpu_offload()
        pipeline.scheduler.step = lambda *a, own=pipeline, step=pipeline.scheduler.step, **k: (
            seen.append(_where(own)) or step(*a, **k)
        )
    patch(ours)
    for _ in range(3):
        assert draw(ours) == draw(stock)
        assert _where(ours) == ["cpu"] * 3 and ours.vae.decoder.conv_in.weight.is_pinned()
        assert type(ours.transformer._hf_hook) is CpuOffload
    assert seen == [["cpu", "cuda", "cpu"]] * 18
    parts = [whole.mover_of(own).cargo for own in (ours.text_encoder, ours.transformer, ours.vae)]
    assert len(uploads) == 3 * sum(len(own.parcels) for own in parts) and not any(
        own.held for own in parts
    )
    del parts
    ours.remove_all_hooks()
    assert host.pinned_bytes() == 0 and draw(ours.to("cuda")) == draw(stock)


@pytest.mark.gpu
def test_a_pipelines_hooks_are_renewed_only_if_that_changes_them(device):
    pipeline = patch(tiny_pipeline())
    pipeline.enable_model_cpu_offload()
    hook, picture = pipeline.transformer._hf_hook, draw(pipeline)
    assert pipeline.transformer._hf_hook is hook and _where(pipeline) == ["cpu"] * 3
    for change in (
        lambda: remove_hook_from_module(pipeline.vae),
        lambda: add_hook_to_module(pipeline.vae.decoder, ModelHook()),
        lambda: setattr(pipeline.vae, "forward", print),
        lambda: setattr(pipeline, "vae", tiny_pipeline().vae),
    ):
        change(), pipeline.maybe_free_model_hooks()
        assert hook is not (hook := pipeline.transformer._hf_hook)
        assert draw(pipeline) == picture


@pytest.mark.gpu
def test_a_modular_pipelines_automatic_offload(device, uploads):
    manager, stock, ours = (
        diffusers.ComponentsManager(),
        tiny_pipeline().to("cuda"),
        tiny_pipeline(),
    )
    for name in ("text_encoder", "transformer", "vae"):
        manager.add(name, getattr(ours, name))
    manager.enable_auto_cpu_offload("cuda", offload_strategy=lambda hooks, **_: hooks)
    patch(ours)
    for _ in range(2):
        assert draw(ours) == draw(stock)
    assert _where(ours) == ["cpu", "cpu", "cuda"] and uploads and host.pinned_bytes() > 0
    manager.disable_auto_cpu_offload()
    assert _where(ours) == ["cpu"] * 3 and host.pinned_bytes() == 0
