import pytest
import torch

from ditfuse.ops.activation import ACTIVATIONS, gelu
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.reduction import has_pytorch_statistics as STATISTICS
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import modulate, residual_modulate
from ditfuse.runtime import choice, evidence, selfcheck, settings, trial
from ditfuse.runtime.experiment import NO_MEMORY
from ditfuse.runtime.launch import variant
from ditfuse.runtime.step import counting, within
from tests.support.bits import as_on_gpu, assert_same_bits, on_reference
from tests.support.every_op import EVERY_OP
from tests.support.tensors import laid_out, maker

pytestmark = pytest.mark.usefixtures("auto_has_kernels")


@pytest.fixture
def other_order(monkeypatch):
    """A PyTorch whose statistics are one bit off in one row."""
    from ditfuse.ops import reduction

    real = reduction.kernel_statistics

    def one_bit_off(*arguments):
        statistics = real(*arguments)
        statistics.view(torch.int32)[5, 1] ^= 1
        return statistics

    monkeypatch.setattr(reduction, "kernel_statistics", one_bit_off)


@pytest.mark.parametrize(
    "norm", [Norm("layer"), Norm("rms"), Norm("rms", rounding="before_weight")]
)
def test_checks_once_and_leaves_the_random_state_alone(device, norm):
    x, state = maker(device, torch.bfloat16)(20, 128), torch.get_rng_state()
    with as_on_gpu(), counting() as tally:
        modulate(x, None, norm=norm), modulate(x[:17], x[0], norm=norm)
    assert (tally.fused, tally.reasons, [*STATISTICS.verdicts.values()]) == (2, {}, [True])
    assert [size > 0 for size in selfcheck.tried.verdicts.values()] == [True, True]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("other_order")
@pytest.mark.parametrize("rounding", ["output", "fp32"])
def test_pytorch_does_a_norm_that_differs_and_the_rest_stays_fused(device, rounding):
    make = maker(device, torch.bfloat16)
    x, rows, index = (
        make(2, 3, 2, 64),
        make(4, 64),
        torch.ones(2, 3, 2, dtype=torch.int32, device=device),
    )
    norm, rope = Norm("rms", weight=rows[0], rounding=rounding), Rope(*make(2, 3, 32))
    for call in (
        lambda: residual_modulate(
            x, x, 0.5, rows, rows[1], norm=norm, update_norm=norm, index=index
        ),
        lambda: qk_norm_rope(x, x, q_norm=norm, rope=rope),
    ):
        with as_on_gpu(), counting() as tally:
            assert_same_bits(call(), on_reference(call))
        assert tally.fused == 2
        assert any("rms norm of width 64 differs" in reason for reason in tally.reasons)


@pytest.mark.usefixtures("other_order")
def test_inexact_keeps_the_kernel(device):
    with within(exact=False), counting() as tally:
        modulate(torch.ones(2, 64, device=device), None, norm=Norm("layer"))
    assert (tally.fused, tally.reasons, STATISTICS.verdicts) == (1, {}, {})
    assert selfcheck.tried.verdicts == {}


def test_activations_and_rotations_are_checked_too(device, monkeypatch):
    x = maker(device, torch.float32)(2, 2, 64)
    calls = lambda: (gelu(x), apply_rope(x, Rope(x[0, :, :32], x[1, :, :32], rounding="addcmul")))  # noqa: E731
    monkeypatch.setattr(torch, "addcmul", lambda total, a, b: total + a * b)
    monkeypatch.setitem(ACTIVATIONS, "gelu_erf", lambda x: x * torch.sigmoid(1.702 * x))
    with as_on_gpu(), counting() as tally:
        actual = calls()
    assert tally.fused == 0 and ["differs" in reason for reason in tally.reasons] == [True, True]
    assert_same_bits(actual, on_reference(calls))


def test_same_bits():
    x = torch.tensor([0.0, torch.nan, 1.0])
    assert evidence.same_bits(x, x.clone())
    for other in (x * -1, x.half(), x[None], torch.tensor([-0.0, torch.nan, 1.0])):
        assert not evidence.same_bits(x, other)


@pytest.mark.parametrize("layout", ["dense", "padded", "permuted rows", "offset", "stepped"])
@pytest.mark.parametrize("name", EVERY_OP)
def test_the_kernel_that_runs_is_the_one_that_was_tried(device, monkeypatch, name, layout):
    bind, launched = choice.bind, []

    def recording(launch, device):
        before, launcher = len(launched), bind(launch, device)
        launched[before:] = [variant(launch)]  # Without the steps of several launches.
        return launcher

    monkeypatch.setattr(choice, "bind", recording)
    make = maker(device, torch.bfloat16)
    x, w = laid_out(make(3, 19, 128), layout), make(128)
    with as_on_gpu(), counting() as tally:
        assert_same_bits(EVERY_OP[name](x, w), on_reference(lambda: EVERY_OP[name](x, w)))
    assert not any("differs" in reason for reason in tally.reasons)
    if (
        name in ("layer_norm", "rms_norm") and layout == "offset"
    ):  # PyTorch has another order there.
        assert launched == [] and any("misaligned" in reason for reason in tally.reasons)
        return
    assert launched[-1] == launched[-2]
    size = selfcheck.tried.known(x.device, (launched[-1], settings.operators()))
    assert size >= min(x.numel(), trial.ELEMENTS) / 4


def test_a_large_call_is_tried_small_and_only_once(device, monkeypatch):
    tried, attempt = [], selfcheck.tried.run
    monkeypatch.setattr(
        selfcheck.tried, "run", lambda *a, **k: tried.append(attempt(*a, **k)) or tried[-1]
    )
    x = maker(device, torch.bfloat16)(4 * trial.ELEMENTS // 128, 3, 128)[:, 0]
    with counting() as tally:
        modulate(x, x[0]), modulate(x[:40], x[0])
    assert (tally.fused, tried) == (2, [trial.ELEMENTS])


def test_no_memory_for_a_trial_means_pytorch_and_another_try(device, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    x = torch.ones(2, 64, device=device)
    with counting() as tally:
        with monkeypatch.context() as short:
            short.setattr(trial, "stand_in", exhausted)
            assert modulate(x, x).eq(2).all()
        modulate(x, x)
    assert (tally.fused, tally.reasons) == (1, {f"modulate: {NO_MEMORY}": 1})


def test_a_call_that_cannot_grow_is_tried_often_and_a_tiny_one_is_not_trusted(device, monkeypatch):
    monkeypatch.setattr(trial, "_resizings", lambda *call: iter(()))
    monkeypatch.setattr(evidence, "ENOUGH", 512)
    compared, x = [], torch.ones(2, 64, device=device)
    monkeypatch.setattr(selfcheck, "same_bits", lambda a, b: compared.append(a.numel()) or True)
    with counting() as tally:
        modulate(x[0, :4], 2.0), modulate(x, x, x)
    assert (tally.fused, tally.reasons) == (1, {f"modulate: {evidence.TOO_SMALL}": 1})
    assert sum(compared) >= 4 * 512  # So much for each kind of data.


@pytest.mark.parametrize("name", ["auto", "triton"])
@pytest.mark.parametrize("transform", ["jvp", "grad", "vmap"])
def test_a_constant_inside_a_transform(device, transform, name):
    constant, x = maker(device, torch.float32)(2, 4, 64)

    def transformed(modulation):
        def function(x):
            return (x * modulation(constant, constant)).sum()

        if transform == "jvp":
            return torch.func.jvp(function, (x,), (x,))
        return getattr(torch.func, transform)(function)(x)

    with choice.backend(name), counting() as tally:
        assert_same_bits(transformed(modulate), transformed(lambda a, b: a * (1 + b)))
    assert (tally.fused, tally.reasons) == (1, {})
