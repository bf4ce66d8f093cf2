import pytest
import torch
import torch.nn.functional as F

from tests.dynamo.rig import assert_compiled_alike, assert_one_kernel_alike, compiled, ours
from tests.support.tensors import maker

WIDTH = 128


def layer(x, *affine):
    return F.layer_norm(x, [WIDTH], *affine)


def by_hand(x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)


def residual(x, y, gate, scale, shift):
    stream = x + gate * y
    return stream, layer(stream) * (1 + scale) + shift


def wan(x, y, gate, scale, shift):
    stream = (x.float() + y * gate.float()).type_as(x)
    return stream, (layer(stream.float()) * (1 + scale.float()) + shift.float()).type_as(x)


def read_early(x, y, gate, scale, shift):
    stream = x + y
    early = stream[:, :1].flip(-1)
    return layer(stream) * early


# Each takes x, y, a gate, a scale, a shift and a weight, and must become these ops and no more.
WHOLE = {
    "modulation": (lambda x, y, g, a, b, w: layer(x) * (1 + a) + b, "modulate"),
    "commuted": (lambda x, y, g, a, b, w: b + a * layer(x, w, w.flip(0)), "modulate"),
    "residual": (lambda x, y, g, a, b, w: residual(x, y, g, a, b), "residual_modulate"),
    "in fp32": (lambda x, y, g, a, b, w: wan(x, y, g, a, b), "residual_modulate"),
    "torch's rms": (
        lambda x, y, g, a, b, w: F.rms_norm(x + y, [WIDTH], w) * a,
        "residual_modulate",
    ),
    "weight last": (lambda x, y, g, a, b, w: w * by_hand(x).to(x.dtype) * (a + 1), "modulate"),
    "weight first": (lambda x, y, g, a, b, w: (by_hand(x.float()) * w).to(x.dtype), "modulate"),
    "sandwich": (lambda x, y, g, a, b, w: x + g * F.rms_norm(y, [WIDTH], w, 1e-5), "modulate"),
    "heads first": (lambda x, y, g, a, b, w: by_hand(x.transpose(0, 1)).to(x.dtype), "modulate"),
}


@pytest.fixture
def operands(device):
    make = maker(device, torch.bfloat16)
    return [*make(2, 2, 16, WIDTH), *make(3, 2, 1, WIDTH), make(WIDTH)]


@pytest.mark.parametrize("pattern", WHOLE)
def test_a_pattern_becomes_one_kernel_with_eagers_bits(pattern, operands, calls):
    function, op = WHOLE[pattern]
    assert_one_kernel_alike(function, *operands)
    assert ours(calls) == {op: 1}
    assert not any(word in name for name in calls for word in ("mul", "add", "mean", "norm"))


PARTLY = {
    "alpha": lambda x, y, g, a, b, w: torch.add(layer(x), b, alpha=2),
    "a number": lambda x, y, g, a, b, w: layer(x) * 0.3 + 0.1,
    "a scalar tensor": lambda x, y, g, a, b, w: layer(x) * w.float()[0],
    "a larger scale": lambda x, y, g, a, b, w: layer(a) * x,
    "read twice": lambda x, y, g, a, b, w: (n := layer(x)) * a + n,
    "squared": lambda x, y, g, a, b, w: (n := layer(x)) * n,
    "read early": lambda x, y, g, a, b, w: read_early(x, y, g, a, b),
    "the stream as a shift": lambda x, y, g, a, b, w: layer(s := x + y) * a + s,
    "an fp32 weight": lambda x, y, g, a, b, w: by_hand(x).to(x.dtype) * w.float(),
    "another dtype": lambda x, y, g, a, b, w: layer(x.float()).half() * a,
}


@pytest.mark.parametrize("pattern", PARTLY)
def test_what_does_not_fit_stays_outside_the_op(pattern, operands, calls):
    assert_compiled_alike(compiled(PARTLY[pattern]), PARTLY[pattern], *operands)
    assert ours(calls) == {"modulate": 1}


def with_statistics(x):
    return torch.native_layer_norm(x, [WIDTH], None, None, 1e-5)


OTHERS = {
    "two axes": (lambda x: F.layer_norm(x, x.shape[1:]), "native_layer_norm"),
    "its statistics": (with_statistics, "native_layer_norm"),
    "float64": (lambda x: layer(x.double()), "native_layer_norm"),
    "a 16-bit mean": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), "mean"),
    "another axis": (lambda x: x * torch.rsqrt(x.float().pow(2).mean(1, True) + 1e-6), "mean"),
    "a sum": (lambda x: x.sum(1), "sum"),
    "a softmax": (lambda x: x.softmax(-1), "_softmax"),
    "a product": (lambda x: x @ x.mT, "bmm"),
}  # fmt: skip


@pytest.mark.parametrize("pattern", OTHERS)
def test_other_reductions_keep_pytorchs_kernels(pattern, operands, calls):
    function, kernel = OTHERS[pattern]
    assert_compiled_alike(compiled(function), function, operands[0])
    assert ours(calls) == {} and calls[f"eager {kernel}"] == 1


def test_a_group_norm_takes_its_silu_and_resampling_stays_whole(device, calls):
    def function(x, weight):
        y = F.silu(F.group_norm(x, 4, weight, weight.flip(0)))
        return F.interpolate(y, scale_factor=1.5, mode="bilinear")

    make = maker(device, torch.float32)
    assert_compiled_alike(compiled(function), function, make(2, 8, 6, 6), make(8))
    assert ours(calls) == {"group_norm": 1} and calls["eager functional"] == 1


WIDENED = {
    "for a product": (lambda x: (y := layer(x).float()) @ y.mT, 0),
    "for pointwise work": (lambda x: layer(x).float()[:, 1:].cos(), 1),
}


@pytest.mark.parametrize("pattern", WIDENED)
def test_a_norm_writes_fp32_only_where_inductor_cannot_widen_it(pattern, operands, calls):
    function, casts = WIDENED[pattern]
    assert_compiled_alike(compiled(function), function, operands[0])
    assert ours(calls) == {"modulate": 1}
    assert calls["eager _to_copy"] + calls["aten _to_copy"] == casts


@pytest.mark.parametrize("terms", [1, 16])
def test_batched_products_keep_eagers_bits_and_strides(terms, operands, calls):
    def function(x, y):
        return torch.bmm(x[:, :terms].mT, y[:, :terms])

    assert_compiled_alike(compiled(function, dynamic=True), function, *operands[:2])
    assert calls["eager bmm"] == 1
