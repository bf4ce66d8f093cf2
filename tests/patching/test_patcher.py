import contextlib
import copy
import functools
import importlib
import inspect
import subprocess
import sys
import warnings

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook

from ditfuse.models.denoisers import flux2
from ditfuse.patching import skipping
from ditfuse.patching.family import TABLE, Kind
from ditfuse.patching.fingerprint import UNREADABLE, fingerprint
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.patching.search import family_in
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting, current_step
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import Rig, on_kernels
from tests.support.bits import assert_same_bits
from tests.support.pipeline import tiny_pipeline

SingleBlock = flux2.stock.Flux2SingleTransformerBlock


@pytest.fixture
def rig(device):
    return Rig(SAMPLES["flux2"].small(), device)


@pytest.mark.parametrize("function", [patch, unpatch, report])
@pytest.mark.parametrize("target", [torch.nn.Linear(2, 2), "flux"])
def test_an_unknown_model_raises_and_lists_the_known_ones(function, target):
    with pytest.raises(TypeError, match=r"Flux2Transformer2DModel, .*AutoencoderKLWan, .*T5Stack"):
        function(target)


def test_twice_is_harmless_and_keeps_the_signatures(rig):
    assert "not patched" in str(report(rig.twin))
    block = patch(rig.twin).transformer_blocks[0]
    forward = block.forward
    assert "Nothing has run yet" in str(report(rig.twin))
    assert patch(rig.twin) is rig.twin and block.forward == forward
    assert (
        list(inspect.signature(forward).parameters)
        == list(inspect.signature(type(block).forward).parameters)[1:]
    )
    rig.assert_all_fused()
    assert str(report(rig.twin)) == "ditfuse: 14 fused calls, 0 fallbacks"


def test_exact_reaches_the_ops(rig):
    seen = []
    rig.twin.proj_out.register_forward_hook(lambda *_: seen.append(current_step().exact))
    rig.run(patch(rig.twin, exact=False)), rig.run(patch(rig.twin))
    assert seen == [False, True] and current_step().exact


def test_unpatch_keeps_hooks_and_stops_a_wrapped_forward(rig):
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    def wrap(model):
        HookRegistry.check_if_exists_or_initialize(
            model.single_transformer_blocks[0]
        ).register_hook(Doubling(), "twice")
        inner = model.transformer_blocks[0].forward
        model.transformer_blocks[0].forward = lambda **arguments: inner(**arguments)

    rig.enable(wrap, "after")
    rig.assert_same()
    state = rig.twin._ditfuse_state.tally
    fused = state.fused
    with counting() as tally:
        assert_same_bits(rig.run(unpatch(rig.twin)), rig.run(rig.stock))
    assert (tally.fused, state.fused) == (0, fused)


def test_a_forward_that_someone_else_owns_is_kept_and_reported(rig):
    def own(model):
        block = model.single_transformer_blocks[0]
        block.forward = lambda **arguments: 2 * SingleBlock.forward(block, **arguments)
        model.transformer_blocks[0].__class__ = type(
            "Mine", (flux2.stock.Flux2TransformerBlock,), {}
        )

    rig.enable(own, "before")
    rig.assert_same()
    reasons = " ".join(report(rig.twin).reasons)
    assert (
        "Mine: it is a subclass" in reasons
        and "Block: other code has replaced its forward" in reasons
    )


def test_a_replaced_norm_is_called(rig):
    rig.enable(
        lambda model: setattr(model.transformer_blocks[0], "norm2", torch.nn.Tanh()), "after"
    )
    rig.assert_same()
    assert list(report(rig.twin).reasons) == [
        "Tanh: it has a hook or was replaced, so it is called on its own"
    ]


def test_an_unknown_argument_goes_to_the_stock_attention(rig):
    patch(rig.twin)
    rig.assert_same(joint_attention_kwargs={"novelty": 1})
    assert all("it was given novelty" in reason for reason in report(rig.twin).reasons)
    assert report(rig.twin).fallback == 2


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(SingleBlock, "forward"), (flux2.stock.Flux2ParallelSelfAttnProcessor, "__call__")],
)
def test_changed_stock_code_runs_as_stock_with_one_warning(rig, monkeypatch, order, owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def changed(*args, **kwargs):
        return original(*args, **kwargs).flip(-1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flux2.single_block.outdated(), flux2.attention_and_mlp.outdated()
        rig.enable(lambda model: monkeypatch.setattr(owner, name, changed), order)
        rig.assert_same(), rig.assert_same()
    assert sum("ditfuse leaves Flux2" in str(warning.message) for warning in caught) == 1
    ((reason, count),) = report(rig.twin).reasons.items()
    assert "its code differs" in reason and count == 2


def test_a_fingerprint_ignores_prose_but_not_behaviour():
    def f(x):
        return x + 1

    plain = f

    def f(x: int) -> int:
        """Documented."""
        return x + 1  # And commented.

    documented = f

    def f(x):
        return x + 2

    assert fingerprint([plain]) == fingerprint([documented]) != fingerprint([f])


def test_a_fingerprint_covers_what_a_decorator_wraps():
    def decorated(function):
        return functools.wraps(function)(lambda x: function(x))

    @decorated
    def f(x):
        return x + 1

    first = f

    @decorated
    def f(x):
        return x + 2

    assert UNREADABLE != fingerprint([first]) != fingerprint([f]) != UNREADABLE


def test_unreadable_code_is_never_reviewed(monkeypatch):
    monkeypatch.setattr(torch.nn.Tanh, "forward", eval("lambda self, x: x"))
    monkeypatch.setattr(skipping, "REVIEWED", {})
    monkeypatch.setattr(skipping, "ALL_REVIEWED", [])
    outdated = skipping.Reviewed(torch.nn, "Tanh", reviewed=UNREADABLE).outdated
    with pytest.warns(RuntimeWarning, match="leaves Tanh unfused"):
        assert outdated()


def test_the_whole_model_compiles(rig):
    torch.compiler.reset()
    expected = rig.run(rig.stock)
    with torch.no_grad(), on_kernels(gradients=True):
        if rig.device == "cpu":  # The model of CUDA's arithmetic cannot be traced.
            expected = patch(copy.deepcopy(rig.stock))(**rig.inputs)
        compiled = torch.compile(patch(rig.twin), backend="eager", fullgraph=True)
        with counting() as tally:
            assert_same_bits(compiled(**rig.inputs), expected)
    assert (tally.fused, tally.reasons) == (14, {})  # The compiler takes the one copy.


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
def test_compiled_blocks_with_gradients_enabled(rig, trained):
    torch.compiler.reset()
    graphs = []
    for model in (rig.stock, patch(rig.twin)):
        model.requires_grad_(trained)
    rig.twin.compile_repeated_blocks(fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with backend("torch"):
        assert_same_bits(rig.twin(**rig.inputs), rig.stock(**rig.inputs))
    assert ["ditfuse" in graph.code for graph in graphs] == [not trained] * 2


def test_a_forward_is_a_method(rig):
    """cache-dit keeps a model's forward, and binds it again when its cache is turned off."""
    forward = patch(rig.twin).forward
    assert (forward.__name__, forward.__self__) == ("forward", rig.twin)
    rig.twin.forward = forward.__get__(rig.twin)
    rig.assert_all_fused()


@pytest.mark.long
def test_cache_dit_can_be_turned_on_and_off(device):
    cache_dit = pytest.importorskip("cache_dit")
    pipeline = tiny_pipeline().to(device)

    def latents():
        generator = torch.Generator().manual_seed(0)
        with on_kernels():
            return pipeline(
                prompt="a fox",
                num_inference_steps=2,
                max_sequence_length=8,
                generator=generator,
                output_type="latent",
            ).images

    expected = latents()
    cache_dit.enable_cache(
        patch(pipeline), cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1)
    )
    assert_same_bits(latents(), expected)  # It skips nothing in its first steps.
    fused = report(pipeline).fused
    cache_dit.disable_cache(pipeline)
    assert_same_bits(latents(), expected)
    assert report(pipeline).fused == 2 * fused > 0


def test_a_forward_from_an_earlier_patch_is_fused(rig):
    block = patch(rig.twin).transformer_blocks[0]
    kept = block.forward
    unpatch(rig.twin)
    block.forward = kept
    rig.assert_all_fused()
    assert report(rig.twin).fused == 14


def test_copy_copy_runs_its_own_weights(rig):
    def negated(model):
        twin = copy.copy(model)
        twin._modules = model._modules | {"proj_out": copy.deepcopy(model.proj_out)}
        twin.proj_out.weight.data.neg_()
        return twin

    usual = rig.run(rig.stock)[0]
    rig.stock, rig.twin = negated(rig.stock), negated(patch(rig.twin))
    assert_same_bits(rig.assert_same(), -usual)


def test_a_block_that_is_added_later_is_fused(rig):
    rig.assert_all_fused()
    first, extra = report(rig.twin).fused, rig.stock.single_transformer_blocks[0]
    for model in (rig.stock, rig.twin):
        model.single_transformer_blocks.insert(0, copy.deepcopy(extra))
    rig.run(rig.twin)
    assert report(rig.twin).fused == 2 * first + 4
    rig.assert_same()


def test_a_part_of_a_block_that_is_replaced_later_is_fused(rig):
    rig.assert_all_fused()
    rig.twin.transformer_blocks[0].attn = copy.deepcopy(rig.stock.transformer_blocks[0].attn)
    rig.run(rig.twin)
    assert rig.twin._ditfuse_state.tally.fused == 2 * 14


@pytest.mark.parametrize("hold", [lambda block: block, lambda block: torch.nn.ModuleList([block])])
def test_blocks_are_found_in_any_module(rig, hold):
    stock, block = (model.single_transformer_blocks[0] for model in (rig.stock, rig.twin))
    target, x, parameters = patch(hold(block)), rig.noise(1, 4, 256), rig.noise(1, 768)
    with on_kernels():
        assert_same_bits(block(x, None, parameters), stock(x, None, parameters))
    assert (report(target).fused, report(target).reasons) == (4, {})
    assert "not patched" in str(report(unpatch(target)))


@pytest.mark.parametrize("family", ["flux", "sd3"])
def test_a_controlnet_gives_its_linears_stocks_layouts(device, family):
    """SD3's blocks hand on transposed streams, and a linear's bits depend on that."""
    rig = Rig(SAMPLES[family].small(), device)
    name = {"flux": "FluxControlNetModel", "sd3": "SD3ControlNetModel"}[family]
    stock = getattr(diffusers, name).from_config(rig.stock.config).to(device, rig.dtype).eval()
    for linear in stock.controlnet_blocks:
        linear.reset_parameters()
    twin, seen = patch(copy.deepcopy(stock)), []
    for model in (stock, twin):
        model.controlnet_blocks[0].register_forward_pre_hook(
            lambda _, x: seen.append(x[0].stride())
        )
    condition = {"controlnet_cond": rig.inputs["hidden_states"]}
    assert_same_bits(*(rig.run(model, **condition) for model in (stock, twin)))
    assert seen[0] == seen[1] and report(twin).fused > 0


@pytest.mark.long
def test_a_new_process_opens_a_pickle_and_gets_its_classes_back(tmp_path):
    rig = Rig(SAMPLES["wan"].small(), "cpu")
    with torch.no_grad():
        torch.save((patch(rig.twin), rig.inputs, rig.stock(**rig.inputs)), tmp_path / "model.pt")
    code = """
import sys, torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock as Block
before = Block.forward, torch.nn.LayerNorm.forward
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
import ditfuse
torch.set_num_threads(1)
with torch.no_grad(), ditfuse.backend("torch"):
    print(torch.equal(model(**inputs)[0], expected[0]), sorted(ditfuse.report(model).reasons)[0])
print(torch.nn.LayerNorm.forward is before[1])
ditfuse.unpatch(model)
print(Block.forward is before[0])
"""
    command = [sys.executable, "-c", code, tmp_path / "model.pt"]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = ["True gated_residual: the backend is set to 'torch'", "True", "True"]
    assert result.stdout.splitlines() == lines, result.stderr


def test_a_modular_pipeline_is_patched_once_it_has_its_models(rig):
    pipeline = diffusers.Flux2KleinAutoBlocks().init_pipeline()
    with pytest.raises(TypeError, match=r"Call load_components\(\) first"):
        patch(pipeline)
    pipeline.update_components(transformer=rig.twin)
    patch(pipeline)
    rig.assert_same()
    assert report(pipeline).fused == report(rig.twin).fused > 0


@pytest.mark.parametrize("changed", [False, True])
def test_a_users_copy_of_a_file_is_patched_only_if_it_is_the_same(
    rig, changed, tmp_path, monkeypatch
):
    source = inspect.getsource(flux2.stock).replace("from ...", "from diffusers.")
    source = source.replace("from ..", "from diffusers.models.")
    if changed:
        source = source.replace("self.gate_fn(x[", "self.gate_fn(-x[")
    name = f"my_flux2_{changed}"
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module(name).Flux2Transformer2DModel.from_config(rig.stock.config)
    own.load_state_dict(rig.stock.state_dict(), assign=True)
    rig.stock, rig.twin = own.to(rig.device), copy.deepcopy(own)
    with pytest.warns(match="Flux2SwiGLU") if changed else contextlib.nullcontext():
        patch(rig.twin)
        rig.assert_same()
    assert any("code differs" in reason for reason in report(rig.twin).reasons) == changed


@pytest.mark.parametrize("name", [name for name in TABLE if TABLE[name].kind is not Kind.LAYER])
def test_each_recipe_knows_its_arguments_by_stocks_names(name):
    """The first may have any name. A name that is not stock's would only ever be declined."""
    for recipe in family_in(TABLE[name]).recipes:
        stock = [*inspect.signature(getattr(recipe.owner, recipe.method)).parameters.values()][1:]
        own = [*inspect.signature(recipe.fused).parameters.values()][1:]
        named = [[p.name for p in ps if p.kind == p.POSITIONAL_OR_KEYWORD] for ps in (own, stock)]
        if not recipe.processors:  # Stock hands those arguments on to the processor.
            assert all(a == b for a, b in zip(*(names[1:] for names in named))), recipe.names


def test_a_patch_belongs_to_the_model_and_not_to_a_pipeline_that_shares_it():
    first = patch(tiny_pipeline())
    unpatch(type(first).from_pipe(first))
    assert "not patched" in report(first).parts["transformer"]


@pytest.mark.filterwarnings("ignore:ditfuse fused nothing")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "silu"])
def test_a_replaced_function_of_pytorch_is_called_until_it_is_put_back(rig, monkeypatch, name):
    rig.assert_all_fused()
    usual = getattr(torch.nn.functional, name)
    halved = functools.wraps(usual)(lambda *args, **kwargs: 0.5 * usual(*args, **kwargs))
    with monkeypatch.context() as replacing:
        replacing.setattr(torch.nn.functional, name, halved)
        assert_same_bits(rig.run(rig.twin), rig.run(rig.stock))
    assert f"replaced torch.nn.functional.{name}" in str(report(rig.twin))
    rig.assert_same()
