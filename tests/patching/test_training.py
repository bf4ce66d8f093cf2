"""What trainers do around a patched model. Each family's own gradients are in its contract."""

import contextlib
import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import apply_group_offloading
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ditfuse.models.linear import lora_node
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.privacy import note_private
from ditfuse.patching.reporting import report
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.linears import as_gguf, block_linears
from ditfuse.samples.training import trained
from tests.models.ranks import run_on_two_ranks
from tests.models.rig import Rig, tensors_of
from tests.models.training import (
    assert_same_step,
    assert_same_weights,
    forward,
    train,
    training,
    with_lora,
)
from tests.support.bits import assert_same_bits
from tests.support.tensors import maker

pytestmark = pytest.mark.without_a_gpu

BF16 = torch.bfloat16


@pytest.fixture
def rig(device):
    rig = Rig(SAMPLES["flux2"].small(), device)
    rig.enable(with_lora, "after")
    return rig


@pytest.fixture
def no_model_of_arithmetic():
    """It has no second derivatives."""


@pytest.fixture(autouse=True)
def _training(request):
    """A CPU takes the references, unless a test asks for the interpreter."""
    is_plain = "no_model_of_arithmetic" in request.fixturenames
    route = backend("auto" if torch.cuda.is_available() else "torch")
    with contextlib.nullcontext() if is_plain else training(), route:
        yield


def on_kernels():
    return backend("auto" if torch.cuda.is_available() else "triton")


def blocks(model):
    return [*model.transformer_blocks, *model.single_transformer_blocks]


def calls_of(model, op):
    """Those that reached the op, on a GPU as a kernel."""
    counts = report(model)
    return counts.fused or sum(n for reason, n in counts.reasons.items() if reason.startswith(op))


def _keeping_products(context, op, *args, **kwargs):
    return op is torch.ops.aten.mm.default


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "by hooks": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: checkpoint.create_selective_checkpoint_contexts(_keeping_products),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_each_kind_of_checkpoint(rig, kind, backward_launches):
    function = functools.partial(checkpoint.checkpoint, **CHECKPOINTS[kind])
    rig.enable(lambda model: model.enable_gradient_checkpointing(function), "after")
    rig.inputs["hidden_states"].requires_grad_()
    with on_kernels():
        assert_same_weights(rig, 1, BF16)
    assert backward_launches


@pytest.mark.parametrize("part", ["ff", "attn.to_q", "attn"])
def test_a_checkpoint_inside_a_block(rig, part):
    def wrap(model):
        block = model.transformer_blocks[0]
        block.set_submodule(part, checkpoint_wrapper(block.get_submodule(part)))

    rig.enable(wrap, "after")
    assert_same_step(rig, BF16)


def test_a_recomputation_in_a_thread_that_knows_nothing_of_the_backend(rig, backward_launches):
    """A GPU's backward pass always runs in one."""
    rig.twin.enable_gradient_checkpointing()
    with on_kernels():
        (y,) = forward(rig.twin, rig.inputs, BF16)
    before = report(rig.twin).fused
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.sum().backward).result()
    assert report(rig.twin).fused > 2 * before > 0 < len(backward_launches)


@contextlib.contextmanager
def _watching_every_module(model):
    handles = [module.register_forward_hook(lambda *_: None) for module in model.modules()]
    yield
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize(
    "watching",
    [_watching_every_module, lambda model: FlopCounterMode(display=False)],
    ids=["hooks", "a dispatch mode with global hooks"],
)
def test_a_watcher_of_one_pass_of_a_checkpointed_model(rig, watching, around):
    gradients = []
    for model in (rig.stock, rig.twin):
        model.enable_gradient_checkpointing()
        with on_kernels():
            with watching(model) if around == "forward" else contextlib.nullcontext():
                (y,) = forward(model, rig.inputs, BF16)
            with watching(model) if around == "backward" else contextlib.nullcontext():
                y.sum().backward()
        gradients.append([p.grad for p in model.parameters() if p.grad is not None])
    assert_same_bits(*gradients)
    assert report(rig.twin).fused


def test_an_unpatched_model_trains_as_stock_beside_a_patched_one(rig):
    other = copy.deepcopy(rig.twin)
    rig.enable(lambda model: model.enable_gradient_checkpointing(), "after")
    assert_same_step(rig, BF16)
    unpatch(rig.twin)
    with counting() as tally:
        assert_same_weights(rig, 1, BF16)
    assert (tally.fused, tally.fallback, report(other).fused) == (0, 0, 0)


def test_the_backward_pass_counts_for_the_model_and_for_its_watcher(rig):
    with counting() as tally:
        (y,) = forward(rig.twin, rig.inputs, BF16)
        before = tally.fused + tally.fallback
        y.sum().backward()
    counts = report(rig.twin)
    assert (counts.fused, counts.fallback) == (tally.fused, tally.fallback)
    assert tally.fused + tally.fallback > before > 0


@pytest.mark.long
def test_twenty_steps_with_accumulation_and_a_loss_scaler(rig):
    scaler = torch.amp.GradScaler(rig.device, init_scale=2.0**24, growth_interval=4)
    assert_same_weights(rig, 20, torch.float16, micro_batches=2, scaler=scaler)


def test_two_calls_under_one_autocast_share_the_casts_of_their_weights(rig):
    gradients = []
    for model in (rig.stock, rig.twin):
        other = rig.inputs | {"timestep": rig.inputs["timestep"] / 2}
        with torch.autocast(rig.device, BF16):
            loss = (model(**rig.inputs)[0] * model(**other)[0]).sum()
        gradients.append(
            torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        )
    assert_same_bits(*gradients)


@pytest.mark.parametrize("autocast", [None, BF16], ids=["plain", "autocast"])
@pytest.mark.parametrize(
    "options",
    [{"lora_alpha": 4}, {"dtype": BF16}, {"lora_dropout": 0.25}, {"r": 1}, {"use_dora": True}, {}],
    ids=["scale 1", "bf16", "dropout", "rank 1", "DoRA", "two"],
)
def test_kinds_of_lora(device, options, autocast):
    def load(model):
        with_lora(model.train(), **options)
        if not options:
            model.add_adapter(copy.deepcopy(model.peft_config["default"]), "second")
            model.set_adapter(["default", "second"])

    rig = Rig(SAMPLES["flux2"].small(), device)
    rig.enable(load, "after")
    assert_same_step(rig, autocast)
    rig.enable(lambda model: model.enable_gradient_checkpointing(), "after")
    with mock.patch.object(lora_node, "_apply", side_effect=lora_node._apply) as in_one_node:
        assert_same_step(rig, autocast)
    is_usual = options and options.keys().isdisjoint({"lora_dropout", "use_dora"})
    assert in_one_node.called == bool(is_usual and (autocast or "dtype" in options))


@pytest.mark.parametrize("autocast", [None, BF16], ids=["plain", "autocast"])
@pytest.mark.parametrize("targets", ["to_q to_k to_v", "to_q to_v", "to_k proj_mlp", "linear"])
def test_loras_beside_other_users_of_their_input(device, targets, autocast, backward_launches):
    def load(model):
        with_lora(model, target_modules=targets.split(), dtype=torch.float32 if autocast else BF16)
        model.enable_gradient_checkpointing()

    rig = Rig(SAMPLES["flux"].small(), device)
    rig.enable(load, "after")
    with on_kernels(), mock.patch.object(lora_node, "_apply", wraps=lora_node._apply) as nodes:
        assert_same_step(rig, autocast)
    assert max(len(call.args[0][0]) for call in nodes.call_args_list) == (
        3 if targets == "to_q to_k to_v" else 1
    )
    assert bool(backward_launches["low_rank_backward"]) == (targets != "linear")


def test_two_backward_passes_through_activations_that_hooks_keep(device, backward_launches):
    """A trained linear has saved the input that the LoRAs then take over."""
    rig, found = Rig(SAMPLES["flux"].small(), device), []
    rig.enable(lambda model: with_lora(model, target_modules=["to_k", "to_v"]), "after")
    for model in (rig.stock, rig.twin):
        for block in blocks(model):
            block.attn.to_q.requires_grad_()
        inputs = copy.deepcopy(rig.inputs)
        leaves = [inputs["hidden_states"].requires_grad_(), *trained(model)]
        with on_kernels(), torch.autograd.graph.save_on_cpu():
            (y,) = forward(model, inputs, BF16)
        first = torch.autograd.grad(y.sum(), leaves, retain_graph=True)
        found.append([*first, *torch.autograd.grad(y.square().sum(), leaves)])
    assert_same_bits(*found)
    assert backward_launches["low_rank_backward"]


@pytest.mark.parametrize("place", ["norm1", "attn"])
def test_a_loras_input_that_a_hook_has_kept_gets_its_whole_gradient(device, place):
    rig, found = Rig(SAMPLES["flux"].small(), device), []
    rig.enable(with_lora, "after")
    for model in (rig.stock, rig.twin):
        kept, inputs = [], copy.deepcopy(rig.inputs)
        inputs["hidden_states"].requires_grad_()
        model.enable_gradient_checkpointing()
        model.transformer_blocks[0].get_submodule(place).register_forward_hook(
            lambda _, args, named, y, kept=kept: kept.append(named.get("hidden_states", y[0])),
            with_kwargs=True,
        )
        (y,) = forward(model, inputs, BF16)
        found.append(torch.autograd.grad(y.sum(), kept[0]))
    assert_same_bits(*found)


def test_a_transposed_term_from_a_later_use_keeps_its_layout(device):
    make = maker(device, BF16)
    weights = [torch.nn.Parameter(make(*shape)) for shape in ((64, 64), (4, 64), (64, 4))]
    layer = lora_node.Adapted(weights[0].requires_grad_(False), None, 1.0, *weights[1:])
    leaf, seeds = make(32, 64).requires_grad_(), [make(32, 64), make(64, 32).t()]

    def gradient(project):
        note_private(x := leaf * 2)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            return torch.autograd.grad([project(x), x * 3], leaf, seeds)[0]

    def stock(x):
        return F.linear(x, layer.weight) + F.linear(F.linear(x, layer.down), layer.up)

    due = gradient(stock)
    got = gradient(lambda x: lora_node.in_one_node([layer], x)[0])
    assert_same_bits(got, due)
    assert got.stride() == due.stride() == (1, 32)


def _as_nf4(model):
    bnb = pytest.importorskip("bitsandbytes")
    for name in block_linears(model):
        old = model.get_submodule(name)
        new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, BF16, quant_type="nf4")
        new.weight = bnb.nn.Params4bit(old.weight.data.cpu(), False, quant_type="nf4", module=new)
        model.set_submodule(name, new.to(old.weight.device))
    model.is_loaded_in_4bit = True


def _as_gguf(model):
    pytest.importorskip("gguf")
    as_gguf(model, block_linears(model), "Q8_0")


STORAGES = {
    "NF4": _as_nf4,
    "GGUF": _as_gguf,
    "fp8": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, BF16),
}


@pytest.mark.parametrize("storage", STORAGES)
def test_a_lora_on_quantised_weights(device, storage):
    def load(model):
        STORAGES[storage](model.requires_grad_(False))
        with_lora(model)
        model.enable_gradient_checkpointing()

    rig = Rig(SAMPLES["flux2"].small(), device)
    rig.enable(load, "after")
    assert_same_weights(rig, 2, BF16)
    assert calls_of(rig.twin, "row_backward")


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_backward_hooks_on_every_module_see_and_change_the_same(rig, kind):
    seen = {}

    def hook_all(model):
        log = seen[model] = {}
        for name, module in blocks(model)[0].named_modules():

            def hook(module, gradients, *others, name=name):
                log[name] = tensors_of((gradients, others))
                return tuple(None if own is None else own * 0.75 for own in gradients)

            getattr(module, f"register_{kind}")(hook)

    assert_same_step(rig, BF16)  # The hooks come after the blocks' records.
    rig.enable(hook_all, "after")
    assert_same_step(rig, BF16)
    assert seen[rig.twin].keys() == seen[rig.stock].keys() >= {"norm1", "attn.norm_q"}
    assert_same_bits(*([seen[m][name] for name in seen[rig.stock]] for m in (rig.twin, rig.stock)))


def test_norms_under_leaf_offload_get_their_gradients(device):
    def offload(model):
        apply_group_offloading(model.requires_grad_(), device, device, offload_type="leaf_level")

    rig = Rig(SAMPLES["qwen-image"].small(), device)
    rig.enable(offload, "after")
    assert_same_step(rig)


def test_a_hook_that_writes_to_a_loras_input(rig):
    def hook(model):
        to_q = model.transformer_blocks[0].attn.to_q
        to_q.register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(0.5))

    rig.enable(hook, "after")
    assert_same_step(rig, BF16)


def test_activations_are_smaller_than_stocks_and_are_freed_by_the_backward_pass(rig):
    def kept(model):
        """What the graph alone keeps alive."""
        storages = []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                y = function(*args, **kwargs or {})
                storages.extend(weakref.ref(x.untyped_storage()) for x in tensors_of((args, y)))
                return y

        def size():
            alive = {id(own): own.nbytes() for ref in storages if (own := ref()) is not None}
            return sum(alive.values())

        with Watch():
            (y,) = forward(model, rig.inputs)
        before = size()
        y.sum().backward()
        return before - size()

    rig.inputs["hidden_states"].requires_grad_()
    gc.disable()
    try:
        assert 0 < kept(rig.twin) < 0.65 * kept(rig.stock)
    finally:
        gc.enable()


def test_a_step_with_gradients_is_not_replayed_and_says_so(rig):
    patch(rig.twin, graphs=True)
    assert_same_weights(rig, 3, BF16)
    assert [*report(rig.twin).unreplayed.values()] == [3]
    assert "gradients are needed" in next(iter(report(rig.twin).unreplayed))


def _on_each_rank(wrap, order):
    def run(mesh):
        torch.manual_seed(0)
        rig = Rig(SAMPLES["flux2"].small(), "cpu", torch.float32)
        rig.stock.requires_grad_().enable_gradient_checkpointing()
        rig.inputs["hidden_states"] += torch.distributed.get_rank()
        weights = []
        for model, is_twin in ((rig.twin, True), (rig.stock, False)):
            if is_twin and order == "after":
                patch(model)
            module = wrap(model)
            if is_twin and order == "before":
                patch(module)
            with backend("triton" if is_twin else "auto"):
                trained = train(model, rig.inputs, 2, BF16, module=module)
            weights.append([getattr(own, "to_local", own.detach)() for own in trained])
        assert_same_bits(*weights)
        counts = report(rig.twin)
        assert counts.fused > 40
        assert all("parameters need gradients" in reason for reason in counts.reasons), counts

    return run


def _sharded(model):
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(BF16)}
    for module in (*blocks(model), model):
        fully_shard(module, **options)
    return model


@pytest.mark.cpu_only("gloo")
@pytest.mark.parametrize("order", [pytest.param("before", marks=pytest.mark.long), "after"])
@pytest.mark.parametrize(
    "wrap", [torch.nn.parallel.DistributedDataParallel, _sharded], ids=["DDP", "FSDP2"]
)
@pytest.mark.long
def test_two_ranks(wrap, order, tmp_path):
    run_on_two_ranks(_on_each_rank(wrap, order), tmp_path)


def test_a_penalty_on_the_gradient(device, no_model_of_arithmetic):
    rig, results = Rig(SAMPLES["flux2"].small(), device, torch.float32), []
    rig.enable(with_lora, "after")
    for model in (rig.stock, rig.twin):
        x = rig.inputs["hidden_states"].clone().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            (y,) = forward(model, rig.inputs | {"hidden_states": x})
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        trained = [p for p in model.parameters() if p.requires_grad]
        results.append([dx, *torch.autograd.grad(dx.square().sum(), trained)])
    # The terms of a second derivative meet in another order.
    for got, due in zip(*reversed(results), strict=True):
        assert (got - due).norm() <= 1e-5 * due.norm()
    assert calls_of(rig.twin, "modulate")


@pytest.mark.usefixtures("no_model_of_arithmetic")
def test_a_second_derivative_through_a_loras_node_and_a_checkpoint(device):
    """With `up` alone in the first derivative, all of it comes through the low-rank input."""
    rig, results = Rig(SAMPLES["flux2"].small(), device), []
    rig.enable(lambda model: with_lora(model, dtype=BF16), "after")
    with mock.patch.object(lora_node, "_apply", side_effect=lora_node._apply) as in_one_node:
        for model in (rig.stock, rig.twin):
            model.enable_gradient_checkpointing()
            layer = blocks(model)[-1].attn.to_out
            with sdpa_kernel(SDPBackend.MATH):
                (y,) = forward(model, rig.inputs)
                loss = (y * torch.linspace(-1, 1, y.shape[-1], device=device)).sum()
                (dup,) = torch.autograd.grad(loss, layer.lora_B.default.weight, create_graph=True)
                earlier = blocks(model)[0].ff.linear_out.lora_B.default.weight
                inputs = layer.lora_A.default.weight, earlier
                results.append(torch.autograd.grad(dup.float().square().sum(), inputs))
    assert in_one_node.called
    for due, got in zip(*results):
        assert (got - due).float().norm() <= 0.03 * due.float().norm() > 0
