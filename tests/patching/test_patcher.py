import functools
import inspect
import warnings

import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook

from ditfuse.models import flux2
from ditfuse.patching.fingerprint import fingerprint
from ditfuse.patching.patcher import FAMILIES, patch, report, unpatch
from ditfuse.runtime.tally import counting, current_tally
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import Rig
from tests.support.bits import assert_same_bits

SingleBlock = flux2.stock.Flux2SingleTransformerBlock


@pytest.fixture
def rig(device):
    return Rig(SAMPLES["flux2"].small(), device)


@pytest.mark.parametrize("function", [patch, unpatch, report])
@pytest.mark.parametrize("target", [torch.nn.Linear(2, 2), "flux"])
def test_an_unknown_model_raises_and_lists_the_known_ones(function, target):
    with pytest.raises(TypeError, match=", ".join(FAMILIES)):
        function(target)


def test_twice_is_harmless_and_keeps_the_signatures(rig):
    assert "not patched" in str(report(rig.twin))
    block = patch(rig.twin).transformer_blocks[0]
    forward = block.forward
    assert "Nothing has run yet" in str(report(rig.twin))
    assert patch(rig.twin) is rig.twin and block.forward is forward
    assert (
        list(inspect.signature(forward).parameters)
        == list(inspect.signature(type(block).forward).parameters)[1:]
    )
    rig.assert_all_fused()
    assert str(report(rig.twin)) == "ditfuse: 18 fused calls, 0 fallbacks"


def test_exact_reaches_the_ops(rig):
    seen = []
    rig.twin.proj_out.register_forward_hook(lambda *_: seen.append(current_tally.get().exact))
    rig.run(patch(rig.twin, exact=False)), rig.run(patch(rig.twin))
    assert seen == [False, True] and current_tally.get() is None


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
    state = rig.twin._ditfuse_state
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
    assert "Mine: it is a subclass" in reasons and "Block: other code has replaced it" in reasons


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


def test_the_whole_model_compiles(rig):
    torch.compiler.reset()
    with torch.no_grad(), counting() as tally:
        compiled = torch.compile(patch(rig.twin), backend="eager", fullgraph=True)
        assert_same_bits(compiled(**rig.inputs), rig.stock(**rig.inputs))
    assert tally.fused + tally.reasons.total() == 15  # The compiler takes the 3 copies.
