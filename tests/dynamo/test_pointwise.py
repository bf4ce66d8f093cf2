from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.exc import InductorError

from ditfuse.dynamo import pointwise
from tests.dynamo.rig import assert_compiled_alike, compiled, ours
from tests.support.libraries import rounded
from tests.support.tensors import maker


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trial_has_every_16_bit_value_in_another_order_for_each_operand(dtype):
    first, second = (
        pointwise.values_for(pointwise.Operand(place, dtype, torch.device("cpu"), True))
        for place in (0, 1)
    )
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    numbers = every[~every.isnan()].view(torch.int16)
    assert torch.isin(numbers, first.view(torch.int16)).all() and first.isnan().any()
    assert (first != second).float().mean() > 0.8


@pytest.mark.usefixtures("inductor")
def test_an_operation_that_differs_for_one_value_is_kept_from_inductor(device, calls, monkeypatch):
    def faulty(graph, inputs):
        """Stands for Inductor. Its tanh and SiLU are wrong at a value that no real input has."""
        for node in graph.graph.nodes:
            if node.target in (torch.ops.aten.tanh.default, torch.ops.aten.silu.default):
                node.target = lambda x, right=node.target: right(x).masked_fill(x == 2**-100, 1)
        return torch.fx.Interpreter(graph).run

    def function(x, y):
        return F.silu(x) * y + x.tanh()

    monkeypatch.setattr(pointwise, "by_inductor", faulty)
    monkeypatch.setattr(pointwise.is_exact, "verdicts", {})
    assert_compiled_alike(compiled(function), function, *maker(device, torch.bfloat16)(2, 4, 64))
    assert calls == {"swiglu": 1, "eager tanh": 1, "aten add.Tensor": 1}


@pytest.mark.usefixtures("inductor")
def test_inductor_fuses_the_rest_with_eagers_roundings_and_layouts(device, calls):
    def function(x, y, weight):
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        z = (x.float() * y + turned.float() * y).to(x.dtype) * x + x
        return F.linear(F.layer_norm(z, [64]).transpose(0, 1) * 0.3, weight), z.mT

    make, run = maker(device, torch.bfloat16), compiled(function, dynamic=True)
    for rows in (5, 9):
        x, y = make(2, rows, 64), make(rows, 64, dtype=torch.float32)
        assert_compiled_alike(run, function, x, y, make(32, 64))
    assert ours(calls) == {"residual_modulate": 1} and calls["aten mul.Tensor"] >= 2
    assert calls["aten stack"] == calls["aten add.Tensor"] == 1


def test_an_activation_between_two_casts_is_one_op_with_its_product(device, calls, monkeypatch):
    def function(x, y):
        return F.silu(x.float()).to(x.dtype) * y, F.silu(y.float()).half()

    monkeypatch.setattr(pointwise, "inexact", set)
    assert_compiled_alike(compiled(function), function, *maker(device, torch.bfloat16)(2, 4, 64))
    assert (calls["swiglu"], calls["eager _to_copy"], calls["eager mul"]) == (2, 2, 0)


@pytest.mark.usefixtures("inductor")
def test_negation_and_relu_are_fused_with_eagers_signs_of_zero(device, calls):
    def function(x):
        return -x.mT, x.mT.relu()

    x = pointwise.values_for(pointwise.Operand(0, torch.bfloat16, torch.device(device), True))
    assert_compiled_alike(compiled(function), function, x.view(-1, 64))
    assert calls["aten mul.Tensor"] == calls["aten where.self"] == 1
    assert not any("eager" in name for name in calls)


@pytest.mark.usefixtures("inductor")
def test_a_cat_with_an_empty_tensor_has_eagers_strides(device):
    def function(x):
        return 2 * torch.cat([x.mT, x.new_zeros(2, 0, 16)], 1).view(-1, 16)

    assert_compiled_alike(compiled(function), function, maker(device, torch.bfloat16)(2, 16, 12))


def test_a_division_by_one_is_dropped_unless_it_makes_floats(device, calls):
    def function(x):
        return x / 1.0, x.long() / 1, x / 2

    x = maker(device, torch.bfloat16)(4, 64)
    assert_compiled_alike(run := compiled(function), function, x)
    assert calls["aten clone"] == 1 and calls["eager div"] + calls["aten div.Tensor"] == 2
    assert run(x)[0].data_ptr() != x.data_ptr()


@pytest.mark.gpu
def test_every_common_operation_has_eagers_bits_one_way_or_the_other(dtype):
    def function(x, y):
        unary = (F.silu, F.gelu, F.relu, F.mish, F.softplus, torch.tanh, torch.sigmoid, torch.exp)
        unary += (torch.log, torch.sqrt, torch.rsqrt, torch.sin, torch.cos, torch.neg, torch.erf)
        return [
            *(each(x) for each in unary),
            *(F.gelu(x, approximate="tanh"), x / y, x / 3, 3 / x, x**3, x * 0.1 + 0.3),
            *(torch.addcmul(x, x, y), torch.lerp(x, y, 0.3), x.clamp(-1, 1), x * y - y),
        ]

    x = pointwise.values_for(pointwise.Operand(7, dtype, torch.device("cuda"), True))
    assert_compiled_alike(compiled(function), function, x, x.flip(0))


@pytest.mark.usefixtures("inductor")
def test_a_graph_is_compiled_although_the_search_for_tilings_fails(device, monkeypatch):
    real, refused = torch._inductor.compile, []

    def compile_unless_it_searches(graph, inputs, options):
        if options.get("triton.coalesce_tiling_analysis", True):
            refused.append(graph)
            raise InductorError(AssertionError(), None)
        return real(graph, inputs, options)

    monkeypatch.setattr(torch._inductor, "compile", compile_unless_it_searches)
    assert_compiled_alike(compiled(lambda x: x * x), torch.square, maker(device, torch.float32)(8))
    assert refused


@pytest.mark.usefixtures("inductor")
def test_a_graph_that_fails_for_another_reason_is_compiled_only_once(monkeypatch):
    refuse = Mock(side_effect=InductorError(KeyError("complex64"), None))
    monkeypatch.setattr(torch._inductor, "compile", refuse)
    with pytest.raises(InductorError, match="complex64"):
        pointwise.by_inductor(torch.fx.symbolic_trace(torch.nn.Identity()), [torch.ones(1)])
    assert refuse.call_count == 1


def _tied_away(x, dtype):
    return rounded(x, 16, ties_away=True).where(x.isfinite(), x).to(dtype)


def _not_contracted(x, y, alpha):
    return (x.float() + y.float() * alpha).to(x.dtype)


@pytest.mark.usefixtures("inductor", "no_verdicts")
@pytest.mark.parametrize("wrong", [None, _tied_away, _not_contracted])
def test_a_trial_fails_on_other_ties_and_on_a_contraction(wrong, monkeypatch):
    def contracted(x, y, alpha):
        return (x.double() + y.double() * torch.tensor(alpha).float()).float().to(x.dtype)

    def rounding(x, dtype):
        return x.to(dtype)

    def standing_in(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is {_tied_away: rounding, _not_contracted: contracted}.get(wrong):
                node.target = wrong
        return torch.fx.Interpreter(graph).run

    graph = torch.fx.Graph()
    wide, narrow = graph.placeholder("wide"), graph.placeholder("narrow")
    cast = graph.call_function(rounding, (wide,), {"dtype": torch.bfloat16})
    total = graph.call_function(contracted, (narrow, cast), {"alpha": 0.3})
    for node in graph.nodes:
        node.meta["val"] = torch.empty(1, dtype=torch.float32 if node is wide else torch.bfloat16)
    monkeypatch.setattr(pointwise, "by_inductor", standing_in)
    due = {None: set(), _tied_away: {cast}, _not_contracted: {total}}[wrong]
    assert pointwise.inexact([cast, total]) == due
