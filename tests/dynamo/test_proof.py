"""The check of a compiled graph: what counts as one, and that it leaves no trace."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ditfuse.dynamo import opaque, stirring
from ditfuse.runtime.evidence import TOO_SMALL
from tests.dynamo.rig import assert_compiled_alike, checked, compiled, eager_graphs
from tests.support.bits import assert_same_bits
from tests.support.tensors import maker


@pytest.fixture
def make(device):
    return maker(device, torch.bfloat16)


@pytest.fixture
def wrong_cumsum(monkeypatch):
    """A compiler that adds up in the wrong direction, which a row of zeros does not show."""

    def runner(function, *call, right=opaque._runner):
        run = right(function, *call)
        backwards = lambda x, *sizes: [y.flip(-1) for y in run([x[0].flip(-1)], *sizes)]  # noqa: E731
        return backwards if "cumsum" in str(function) else run

    monkeypatch.setattr(opaque, "_runner", runner)
    monkeypatch.setattr(opaque, "runners", {})


@pytest.mark.usefixtures("wrong_cumsum")
@pytest.mark.parametrize("first", [0.0, torch.nan, torch.inf])
def test_a_first_call_on_values_that_hide_a_fault(make, first):
    def function(x, y):
        return x.cumsum(-1) + y

    run, (x, y) = compiled(function), make(2, 4, 64)
    with checked(), pytest.warns(RuntimeWarning, match="differs from eager PyTorch"):
        run(torch.full_like(x, first), y)
    with checked():
        assert_same_bits(run(x, y), function(x, y))


@pytest.mark.usefixtures("wrong_cumsum")
def test_a_gate_whose_weight_starts_at_zero_hides_nothing(make):
    x, gate = make(4, 64), nn.Parameter(0 * make(64))
    with checked(), pytest.warns(RuntimeWarning, match="differs from eager PyTorch"):
        compiled(lambda x: x + gate * x.cumsum(-1))(x)
    assert not gate.any()


@pytest.mark.usefixtures("wrong_cumsum")
def test_floats_that_become_an_index_keep_their_values_so_the_check_waits_for_real_ones(make):
    def function(x, table):
        return table[x.cumsum(-1).argmax(-1)]

    run, x, table = compiled(function), make(4, 64), make(64, 64)
    with checked() as counts:
        run(0 * x, table), run(0 * x, table)
    assert counts.reasons == {f"A graph runs eagerly: {stirring.DULL}": 2}
    with checked(), pytest.warns(RuntimeWarning, match="differs from eager PyTorch"):
        assert_same_bits(run(x, table), function(x, table))


def test_a_constant_timestep_that_picks_the_last_row_is_left_alone(make):
    def function(x, time, table):
        return table[time.long()] * x.cumsum(-1)

    assert_compiled_alike(compiled(function), function, make(2, 64), 0 * make(2) + 9, make(10, 64))


def test_a_large_graph_with_hardly_any_result_is_not_taken_as_checked(make):
    with checked() as counts:
        compiled(lambda x: x.tanh().sum())(make(256, 256))
    assert eager_graphs(counts) == [f"A graph runs eagerly: {TOO_SMALL}"]


def test_resampling_by_keyword_after_a_first_call_on_zeros(device):
    def function(x):
        return F.interpolate(input=x, scale_factor=1.7, mode="bilinear")

    run, x = compiled(function), torch.randn(1, 4, 18, 18, device=device)
    assert_compiled_alike(run, function, 0 * x)
    assert_compiled_alike(run, function, x)


REWRITTEN = {
    "addcmul_": lambda x, y, z: x.clone().addcmul_(y, z, value=0.3),
    "addcdiv_": lambda x, y, z: x.clone().addcdiv_(y, z, value=0.3),
    "addcdiv": lambda x, y, z: torch.addcdiv(x, y, z, value=0.3),
    "add_": lambda x, y, z: x.clone().add_(y, alpha=0.3),
    "_foreach_lerp_": lambda x, y, z: (torch._foreach_lerp_([x := x.clone()], [y], 0.7), x)[1],
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_what_dynamo_would_rewrite_has_the_bits_of_the_users_python(make, name):
    handlers = torch._dynamo.variables.TorchInGraphFunctionVariable._get_handlers()
    assert_compiled_alike(
        compiled(REWRITTEN[name], fullgraph=True), REWRITTEN[name], *make(3, 64, 64)
    )
    assert torch._dynamo.config.enable_dynamo_decompositions and torch.addcdiv in handlers


def test_so_it_has_on_both_sides_of_a_graph_break(make):
    def function(x, y, z):
        x = REWRITTEN["addcmul_"](x, y, z)
        torch._dynamo.graph_break()
        return REWRITTEN["addcdiv"](x, y, z)

    assert_compiled_alike(compiled(function), function, *make(3, 64, 64))


def test_a_setting_that_tracing_has_compiled_in(make):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x)

    run, x = compiled(function), make(2, 2, 16, 64)
    with sdpa_kernel(SDPBackend.MATH), checked():
        before = [run(x), run(x)]
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            after, due = [run(x), run(x)], function(x)
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    assert_same_bits(after, [due] * 2)
    assert not torch.equal(before[1], due)


@torch.library.custom_op("ditfuse_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


jitter.register_fake(torch.empty_like)

DRAWING = {
    "randn": lambda x: x + torch.randn(x.shape, device=x.device),
    "in place": lambda x: x * torch.empty_like(x).uniform_(),
    "multinomial": lambda x: x.float().softmax(-1).multinomial(16),
    "dropout": lambda x: torch.native_dropout(x, 0.5, True)[0] * 2,
    "a custom op": lambda x: jitter(x) * 2,
}


@pytest.mark.parametrize("name", DRAWING)
def test_a_graph_draws_eagers_numbers_at_each_size(make, name):
    outcomes, inputs = [], [make(rows, 64) for rows in (4, 4, 7, 7)]
    for run in (DRAWING[name], compiled(DRAWING[name], dynamic=True)):
        torch.manual_seed(1)
        with checked() as counts:
            outcomes.append([*map(run, inputs), torch.rand(2, device=inputs[0].device)])
    assert_same_bits(*outcomes)
    assert eager_graphs(counts) == []


def test_what_another_thread_draws_during_the_check_is_not_drawn_again(device, make, monkeypatch):
    drawn = []

    def draw():
        drawn.append(tuple(torch.rand(4, device=device).tolist()))

    def runner(function, *call, right=opaque._runner):
        own = right(function, *call)

        def run(tensors, sizes):
            if type(tensors[0]) is torch.Tensor:
                (thread := threading.Thread(target=draw)).start(), thread.join()
            return own(tensors, sizes)

        return run

    monkeypatch.setattr(opaque, "_runner", runner)
    monkeypatch.setattr(opaque, "runners", {})
    with checked() as counts:
        compiled(lambda x: x.cumsum(-1) + torch.rand_like(x))(make(64, 64))
    assert drawn and eager_graphs(counts) == []
    for _ in range(8):
        draw()
    assert len(set(drawn)) == len(drawn)


@pytest.mark.usefixtures("inductor")
def test_a_layout_that_changes_at_a_later_size_draws_nothing_twice(make, monkeypatch):
    def function(x):
        return (x + torch.rand_like(x)).softmax(-1) * 2

    def runner(function, *call, right=opaque._runner):
        own = right(function, *call)

        def run(tensors, sizes):
            odd = type(tensors[0]) is torch.Tensor and len(tensors[0]) == 7
            return [y.mT.contiguous().mT if odd else y for y in own(tensors, sizes)]

        return run if "softmax" in str(function) else own

    monkeypatch.setattr(opaque, "_runner", runner)
    monkeypatch.setattr(opaque, "runners", {})
    outcomes, inputs = [], [make(rows, 64) for rows in (4, 7, 7, 4)]
    for run in (function, compiled(function, dynamic=True)):
        torch.manual_seed(1)
        with checked() as counts:
            outcomes.append([*map(run, inputs)])
    assert_same_bits(*outcomes)
    assert [counts.reasons[reason] for reason in eager_graphs(counts)] == [2]
