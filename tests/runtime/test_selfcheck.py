import pytest
import torch

from ditfuse.ops import activation
from ditfuse.ops.activation import gelu
from ditfuse.ops.head import call as head
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row import call as row
from ditfuse.ops.row.modulate import modulate, residual_modulate
from ditfuse.runtime import choice, selfcheck
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.tally import Tally, counting
from tests.support.bits import as_on_gpu, assert_same_bits, on_reference
from tests.support.tensors import maker


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    """No verdicts yet, and "auto" takes the interpreter as it would a GPU."""
    obstacle = choice.obstacle
    monkeypatch.setattr(
        choice, "obstacle", lambda device, mode: obstacle(device, mode.replace("auto", "triton"))
    )
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr("ditfuse.ops.reduction._PROBE_ROWS", 32)
    for module in (activation, head, row):
        for operator in vars(module).values():
            if isinstance(operator, Operator):
                monkeypatch.setattr(operator, "routes", {})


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
    assert (tally.fused, tally.reasons, list(selfcheck._verdicts.values())) == (2, {}, [True])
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
    with counting(Tally(exact=False)) as tally:
        modulate(torch.ones(2, 64, device=device), None, norm=Norm("layer"))
    assert (tally.fused, tally.reasons, selfcheck._verdicts) == (1, {}, {})


def test_activations_and_rotations_are_checked_too(device, monkeypatch):
    x = maker(device, torch.float32)(2, 2, 64)
    calls = lambda: (gelu(x), apply_rope(x, Rope(x[0, :, :32], x[1, :, :32], rounding="addcmul")))  # noqa: E731
    monkeypatch.setattr(torch, "addcmul", lambda total, a, b: total + a * b)
    monkeypatch.setattr(
        torch.nn.functional, "gelu", lambda x, approximate: x * torch.sigmoid(1.702 * x)
    )
    with counting() as tally:
        actual = calls()
    assert tally.fused == 0 and ["differs" in reason for reason in tally.reasons] == [True, True]
    assert_same_bits(actual, on_reference(calls))


def test_same_bits():
    x = torch.tensor([0.0, torch.nan, 1.0])
    assert selfcheck.same_bits(x, x.clone())
    for other in (x * -1, x.half(), x[None], torch.tensor([-0.0, torch.nan, 1.0])):
        assert not selfcheck.same_bits(x, other)
