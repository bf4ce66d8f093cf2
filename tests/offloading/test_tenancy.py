"""`offload` on real models and pipelines."""

import copy
import weakref
from unittest import mock

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import apply_first_block_cache, apply_group_offloading
from torch import nn

from ditfuse.models.parts import norms
from ditfuse.offloading import host, weights
from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching.forwards import MARK
from ditfuse.patching.patcher import offload, unpatch
from ditfuse.patching.reporting import report
from ditfuse.patching.verification import verify
from ditfuse.samples import linears
from ditfuse.samples.autoencoders import AUTOENCODERS, noise
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.relatives import RELATIVES
from tests.offloading.pair import Pair
from tests.offloading.toy import Toy, Twins
from tests.support.bits import assert_same_bits
from tests.support.pipeline import draw, tiny_pipeline

pytestmark = pytest.mark.usefixtures("keep", "recipes")


class Steps(Pair):
    """A resident stock denoiser, and the same offloaded."""

    def __init__(self, sample, device, prepare=lambda model: None, blocks=6):
        self.sample = sample.small().shallow(blocks) if blocks else sample.small()
        self.stock, self.ours = (self.sample.model(torch.bfloat16, device) for _ in range(2))
        self.inputs = self.sample.inputs(self.stock, torch.bfloat16, device)
        self.both(prepare)
        offload(self.ours.cpu(), memory="4GiB")
        self.cargo = tenancy_of(self.ours).tenant.cargo

    def assert_same(self, calls=3):
        with mock.patch.object(self.cargo, "_give_up_the_slot_of") as giving_up:
            results = [self.assert_same_output(self.inputs) for _ in range(calls)]
        assert self.cargo.slots and not giving_up.called
        return results[-1]


_USUAL = ("flux2", "sdxl", "dit")
_ALL = {
    name: own for name, own in (SAMPLES | RELATIVES).items() if hasattr(diffusers, own.class_name)
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in _USUAL else pytest.mark.slow) for name in _ALL]
)
def test_each_family_has_the_bits_of_the_resident_model(name, device, uploads, monkeypatch):
    monkeypatch.setattr(norms, "SMALL", 0)
    steps = Steps(_ALL[name], device, blocks=0 if name == "sdxl" else 6)
    steps.assert_same()
    counts = report(steps.ours)
    assert counts.fused if device == "cuda" else any("'torch'" in r for r in counts.reasons)
    assert not any("hook" in reason for reason in counts.reasons)
    uploads.clear(), steps.assert_same(1)
    assert 0 < len(uploads) <= len(steps.cargo.blocks) - len(steps.cargo.resident)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == "wan" else pytest.mark.slow) for name in AUTOENCODERS],
)
def test_a_streamed_vae(name, device):
    sample = AUTOENCODERS[name].small()
    stock, ours = (sample.model(torch.bfloat16, device) for _ in range(2))
    offload(ours.cpu(), memory="4GiB")
    z, x = (noise(own, torch.bfloat16, device) for own in (sample.latent_shape, sample.pixel_shape))
    for _ in range(2):
        assert_same_bits(ours.decode(z).sample, stock.decode(z).sample)
        codes = [vae.encode(x)[0] for vae in (ours, stock)]  # Most are distributions.
        assert_same_bits(*(getattr(code, "parameters", code) for code in codes))
    assert tenancy_of(ours).tenant.cargo.slots


def test_a_unets_levels_are_opened_down_to_its_blocks():
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(**SAMPLES["sdxl"].config).to_empty(device="meta")
    with pytest.MonkeyPatch.context() as as_if_real:
        as_if_real.setattr(weights, "is_movable", lambda tensor: True)
        blocks = weights.blocks_of(unet)
    kinds = [type(block).__name__ for block in blocks]
    assert (kinds.count("BasicTransformerBlock"), kinds.count("ResnetBlock2D")) == (70, 17)


WEIGHTS = {
    "GGUF": lambda m: linears.as_gguf(m, linears.block_linears(m), "Q4_0"),
    "FP8": lambda m: linears.as_float8(m, linears.block_linears(m), per_row=True),
    "fp8 storage": lambda m: m.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16),
}


@pytest.mark.parametrize("patched", [True, False], ids=["patched", "not patched"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_quantised_weights_are_packed_once(kind, patched, device, monkeypatch):
    if kind == "FP8" and device == "cpu" and patched:
        pytest.skip("a CPU divides in another way than the recipe")
    steps = Steps(SAMPLES["flux2"], device, WEIGHTS[kind])
    monkeypatch.setattr("ditfuse.runtime.choice.is_disabled", lambda: not patched)
    homes = [own.homes[:] for own in steps.cargo.parcels]
    steps.assert_same()
    assert [own.homes for own in steps.cargo.parcels] == homes
    assert {own.device.type for own in unpatch(steps.ours).parameters()} == {"cpu"}


def test_loras_come_and_go(device):
    steps = Steps(SAMPLES["flux2"], device)
    plain, homes = steps.assert_same(), [own.homes[0] for own in steps.cargo.parcels]
    steps.both(lambda model: linears.with_loras(model, linears.block_linears(model), 2, rank=4))
    adapted = steps.assert_same()
    steps.both(lambda model: model.set_adapters(["adapter_1"], [0.5]))
    assert not torch.equal(steps.assert_same(), adapted) and not torch.equal(adapted, plain)
    steps.both(lambda model: model.unload_lora())
    assert_same_bits(steps.assert_same(), plain)
    assert {*homes} == {home for own in steps.cargo.parcels for home in own.homes}


def test_a_fused_lora_and_a_hot_swap_survive(device):
    def with_exact_lora(model):
        """Its product is exact, so that a CPU and a GPU merge it alike."""
        linears.with_loras(model, linears.block_linears(model), 1, rank=4)
        model.set_adapters(["adapter_0"], [1.0])
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data = (torch.randint(-1, 2, weight.shape) / 16).to(weight)

    def swap(model):
        state = {
            k.replace(".adapter_0", ""): -v.cpu()
            for k, v in model.state_dict().items()
            if "lora_A" in k
        }
        state |= {
            k.replace(".adapter_0", ""): v.cpu()
            for k, v in model.state_dict().items()
            if "lora_B" in k
        }
        model.load_lora_adapter(state, prefix=None, adapter_name="adapter_0", hotswap=True)

    steps = Steps(SAMPLES["flux2"], device, with_exact_lora)
    first = steps.assert_same()
    steps.both(swap)
    assert not torch.equal(steps.assert_same(), first)
    steps.both(lambda model: (model.fuse_lora(), model.unload_lora()))
    steps.assert_same()
    states = [
        [own.cpu() for own in m.state_dict().values()] for m in (unpatch(steps.ours), steps.stock)
    ]
    assert_same_bits(*states)


def test_a_block_that_a_cache_skips_is_not_uploaded(device, uploads):
    config = diffusers.FirstBlockCacheConfig(threshold=10.0)
    steps = Steps(SAMPLES["flux"], device, lambda model: apply_first_block_cache(model, config))
    counts = []
    with steps.stock.cache_context("cond"), steps.ours.cache_context("cond"):
        for _ in range(4):
            uploads.clear()
            steps.assert_same(1)
            counts.append(len(uploads))
    assert counts[0] == 12 and counts[-1] == 2


def test_compiled_blocks(device):
    steps = Steps(SAMPLES["flux2"], device)
    torch.compiler.reset()
    steps.ours.compile_repeated_blocks(fullgraph=True, backend="eager")
    steps.assert_same()


def test_a_later_compile_of_the_whole_model_runs_it_uncompiled(device, uploads):
    twins, graphs = Twins(device), []
    compiled = torch.compile(twins.ours, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_bits(compiled(twins.x), twins.stock(twins.x))
    assert len(uploads) == 8 and graphs == []


def test_models_that_share_a_module(device):
    class Both:
        components = {"transformer": Toy(), "controlnet": Toy()}  # noqa: RUF012

    first, second = Both.components.values()
    second.first, x = first.first, torch.randn(3, 96, device=device)
    due = [model(x) for model in copy.deepcopy(nn.ModuleList([first, second])).to(device)]
    offload(Both(), memory="4GiB")
    homes = tenancy_of(first).tenant.cargo.trunk.homes[:]
    for _ in range(3):
        assert_same_bits([first(x), second(x)], due)
    assert tenancy_of(first).tenant.cargo.trunk.homes == homes
    assert unpatch(Both()) and first.first.weight.is_cpu


def test_a_pipeline_draws_the_resident_picture_and_saves_a_stock_one(device, tmp_path):
    stock, ours = tiny_pipeline().to(device), offload(tiny_pipeline(), memory="4GiB")
    assert ours._execution_device.type == device and MARK in vars(ours.vae)
    for _ in range(2):
        assert draw(ours) == draw(stock)
    assert report(ours).offloaded.keys() == {"transformer", "text_encoder", "vae"}
    assert verify(ours, prompt="a fox", num_inference_steps=1, max_sequence_length=16).identical
    for name in ("transformer", "text_encoder", "vae"):
        part = getattr(ours, name)
        part.save_pretrained(tmp_path / name)
        loaded = type(part).from_pretrained(tmp_path / name, dtype=torch.bfloat16)
        due = [own.cpu() for own in getattr(stock, name).parameters()]
        assert_same_bits([*loaded.parameters()], due)
    home = weakref.ref(tenancy_of(ours.vae).tenant.cargo.trunk.homes[0])
    offload(ours, memory="3GiB")
    assert tenancy_of(ours.vae).tenant.cargo.trunk.homes == [home()]
    assert draw(ours) == draw(stock) and report(ours).budget == 3 * 2**30
    ours.remove_all_hooks()
    assert host.pinned_bytes() == 0 and report(ours).budget is None
    assert draw(ours.to(device)) == draw(stock)


def test_gradients_get_a_clear_error(device):
    model = offload(Toy(), memory="4GiB")
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"cannot give gradients.*no_grad"):
        model(torch.ones(96, device=device))


def _with_unknown_weight(model):
    model.last.weight = nn.Parameter(model.last.weight.data.to_sparse())


def _in_groups(model):
    apply_group_offloading(model, "cpu", offload_type="leaf_level")


def _as_a_whole(model):
    accelerate.cpu_offload_with_hook(model, "cpu")


MISUSES = {
    "too small a budget": (ValueError, r"is 0.00 GiB, but Toy needs 0\.\d+ GiB", None, 1000),
    "a bad size": (ValueError, "memory is 'lots'", None, "lots"),
    "model offload": (ValueError, "another way.*remove_all_hooks", _as_a_whole, None),
    "sequential": (
        ValueError,
        "another way",
        lambda m: accelerate.cpu_offload(m.last, "cpu"),
        None,
    ),
    "group offload": (ValueError, "another way.*group", _in_groups, None),
    "a whole compile": (ValueError, "compiled as a whole", lambda m: m.compile(), None),
    "weights on meta": (ValueError, "meta device", lambda m: m.last.to("meta"), None),
    "an unknown weight": (TypeError, "cannot move", _with_unknown_weight, None),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_gets_a_clear_error_before_anything_moves(misuse):
    error, message, prepare, memory = MISUSES[misuse]
    model = Toy()
    prepare and prepare(model)
    before = model.first.weight.data_ptr(), sorted(vars(model))
    with pytest.raises(error, match=message):
        offload(model, memory=memory)
    assert (model.first.weight.data_ptr(), sorted(vars(model))) == before


@pytest.mark.parametrize("where", ["cpu", "cuda:99"])
def test_it_needs_a_gpu_and_a_model(where, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(RuntimeError, match=f"needs a CUDA or ROCm GPU.*{where}"):
        offload(Toy(), device=where)
    with pytest.raises(TypeError, match="holds no model"):
        offload(object())
