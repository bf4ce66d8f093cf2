import pytest
import torch
import torch.nn.functional as F

from tests.dynamo.rig import assert_compiled_alike, assert_one_kernel_alike, compiled, ours
from tests.support.tensors import maker

WIDTH, BATCH, TOKENS = 128, 2, 5


def block(cut):
    def function(x, y, table, values):
        gate, shift, scale = cut(table, values)
        stream = x + y * gate
        return stream, F.layer_norm(stream, [WIDTH]) * (1 + scale) + shift

    return function


def operands(device, table, values, table_dtype=torch.bfloat16):
    make = maker(device, torch.bfloat16)
    return *make(2, BATCH, TOKENS, WIDTH), maker(device, table_dtype)(*table), make(*values)


CUTS = {
    "chunks": (lambda t, v: (t[None] + v).chunk(3, 1), (3, WIDTH), (BATCH, 3, WIDTH)),
    "a lower rank": (lambda t, v: (v + t).chunk(3, -2), (3, WIDTH), (BATCH, 3, WIDTH)),
    "for each token": (lambda t, v: (t + v).unbind(2), (3, WIDTH), (BATCH, TOKENS, 3, WIDTH)),
    "the first axis": (lambda t, v: (t + v).unbind(), (3, 1, 1, WIDTH), (3, BATCH, 1, WIDTH)),
    "the last axis": (
        lambda t, v: (t + v).split([WIDTH] * 3, 2),
        (1, 3 * WIDTH),
        (BATCH, 1, 3 * WIDTH),
    ),
}


@pytest.mark.parametrize("name", CUTS)
def test_the_kernel_adds_the_table(name, device, calls):
    cut, *shapes = CUTS[name]
    assert_one_kernel_alike(block(cut), *operands(device, *shapes))
    assert ours(calls) == {"residual_modulate": 1}
    assert not any("add" in call for call in calls)


def test_a_wider_table_and_dynamic_shapes(device, calls):
    cut, *shapes = CUTS["for each token"]
    function = block(cut)
    x, y, table, values = operands(device, *shapes, torch.float32)
    run = compiled(function, dynamic=True)
    for tokens in (TOKENS, TOKENS - 1):
        x, y, values = (t[:, :tokens].clone() for t in (x, y, values))
        assert_compiled_alike(run, function, x, y, table, values)
    assert ours(calls) == {"residual_modulate": 1} and not any("add" in call for call in calls)


@pytest.mark.parametrize("table", [(1, WIDTH), (WIDTH,)])
def test_a_term_that_is_broadcast_along_the_cut_is_added_before(table, device, calls):
    function = block(lambda t, v: (t + v).chunk(3, 1))
    assert_compiled_alike(compiled(function), function, *operands(device, table, (BATCH, 3, WIDTH)))
    assert ours(calls) == {"residual_modulate": 1}
    assert calls["aten add.Tensor"] + calls["eager add"] == 1
