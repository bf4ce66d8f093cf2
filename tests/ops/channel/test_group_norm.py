import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.channel import axes, groups
from ditfuse.ops.channel.group_norm import group_norm
from ditfuse.runtime.choice import backend
from ditfuse.runtime.launch import TILE_ELEMENTS
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_agree, assert_same_bits, on_kernel
from tests.support.tensors import (
    DTYPES,
    LAYOUTS,
    SEEDS,
    VALUES,
    assert_fills_exactly,
    laid_out,
    maker,
    real_strides,
    values,
)

every_release = pytest.mark.parametrize(
    "release",
    ["installed"] if torch.cuda.is_available() else ["older", "between", "newer"],
    indirect=True,
)


def channels_last(x):
    return axes.arranged(x, axes.channels_last(x.dim()))


@every_release
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.each_triton
def test_matches_torch(device, dtype, release, layout):
    make = maker(device, dtype)
    x, weight, bias = layout(make(1, 8, 18, 16) * 3 + 2), make(8), make(8)
    with as_on_gpu():
        due = F.silu(F.group_norm(x, 4, weight, bias, 1e-6))
    y = on_kernel(lambda: group_norm(x, 4, weight, bias, 1e-6, activation="silu"))
    assert_same_bits(y, due)
    assert y.stride() == due.stride()


@given(
    shape=st.lists(st.integers(2, 7), min_size=1, max_size=3),
    sizes=st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3]), st.sampled_from([2, 5, 8])),
    parameters=st.sampled_from(["", "w", "b", "wb"]),
    element=DTYPES,
    kind=VALUES,
    layout=st.sampled_from(["dense", "offset", "channels last", "padded", "permuted"]),
    seed=SEEDS,
)
@pytest.mark.each_triton
def test_any_shape(device, shape, sizes, parameters, element, kind, layout, seed):
    torch.manual_seed(seed)
    (batch, count, width), make = sizes, maker(device, element)
    x = values((batch, count * width, *shape), element, device, kind)
    x = channels_last(x) if layout == "channels last" else laid_out(x, layout)
    weight, bias = (make(count * width) if name in parameters else None for name in "wb")
    with as_on_gpu():
        due = F.group_norm(x, count, weight, bias)
    y = on_kernel(lambda: group_norm(x, count, weight, bias))
    assert_same_bits(y, due)
    assert real_strides(y) == real_strides(due)


@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels last"])
@pytest.mark.parametrize("scale", [1.0, 1e-36], ids=["usual", "tiny"])
def test_statistics_of_long_chains(device, last, scale, monkeypatch):
    """Tiny gaps make a chain start over, with true divisions."""
    if device == "cpu":
        monkeypatch.setattr(groups, "ROUND_ELEMENTS", 4)
        monkeypatch.setattr(groups, "TILE_ELEMENTS", TILE_ELEMENTS)
    positions = 2 * groups.ROUND_ELEMENTS * 512 // 3 + 300
    x = (torch.randn(1, 3, positions // 4 * 4, 1, device=device) + 1) * scale
    last = last and groups.orders.group_order(x.device).channels_last
    x = channels_last(x) if last else x
    with as_on_gpu():
        _, *due = torch.native_group_norm(x, None, None, *x.shape[:3], 1, 1e-6)
    assert_same_bits(groups.kernel_statistics(x, 1, 1e-6, last), due)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [999_936, 3_000_000], ids=["quick", "true"])
def test_statistics_of_the_longest_chains_for_each_division(length):
    x = torch.randn(1, 2, 256 * length, 1, device="cuda").add_(1)
    _, *due = torch.native_group_norm(x, None, None, *x.shape[:3], 1, 1e-6)
    assert_same_bits(groups.kernel_statistics(x, 1, 1e-6, False), due)


@given(layout=LAYOUTS)
def test_fills_any_out(device, layout):
    make = maker(device, torch.bfloat16)
    x, weight = make(2, 6, 3, 5), make(6)
    assert_fills_exactly(lambda out: group_norm(x, 2, weight, activation="silu", out=out), layout)


def test_in_place(device):
    x = maker(device, torch.bfloat16)(2, 6, 3, 5)
    due = on_kernel(lambda: group_norm(x, 3))
    assert on_kernel(lambda: group_norm(x, 3, out=x)) is x
    assert_same_bits(x, due)


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 1, 1), (1, 6, 2, 2, 2, 2), (0, 6, 4)])
def test_shapes_without_a_kernel_have_torchs_result(device, shape, auto_has_kernels):
    x = torch.randn(shape, device=device)
    assert_same_bits(group_norm(x, 2), F.group_norm(x, 2))


def test_the_self_check_passes_and_pytorch_normalises_if_not(device, auto_has_kernels, monkeypatch):
    monkeypatch.setattr(groups, "ROUND_ELEMENTS", 4)
    make = maker(device, torch.bfloat16)
    x, weight = make(1, 4, 8, 4), make(4)
    with as_on_gpu(), counting() as tally:
        assert_same_bits(group_norm(x, 2, weight), F.group_norm(x, 2, weight))
        assert (tally.fused, tally.reasons) == (1, {})
        monkeypatch.setattr(groups, "has_pytorch_statistics", lambda *_: False)
        y = group_norm(x[:, :, :4], 2, weight, activation="silu")
        assert_same_bits(y, F.silu(F.group_norm(x[:, :, :4], 2, weight)))
    assert [reason.partition(" differs")[0] for reason in tally.reasons] == [
        "channel: the kernel's group norm"
    ]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_groups": 4}, ValueError, "num_groups is 4; expected a divisor of x's 6 channels"),
        ({"num_groups": 0}, ValueError, "num_groups is 0"),
        ({"num_groups": 2.5}, TypeError, "groups is 2.5; expected an integer"),
        ({"weight": torch.ones(5)}, ValueError, r"weight has shape \[5\]; expected \[6\]"),
        ({"bias": torch.ones(6).half()}, TypeError, "bias has dtype torch.float16"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"x": torch.ones(6)}, ValueError, "expected 2 or more axes"),
        ({"x": torch.ones(1, 6, 2).long()}, TypeError, "x has dtype torch.int64"),
    ],
)
def test_bad_input(change, error, message):
    out = torch.zeros(1, 6, 2)
    with pytest.raises(error, match=message):
        group_norm(**{"x": torch.randn(1, 6, 2), "num_groups": 2, "out": out} | change)
    assert not out.any()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    "shape", [(1, 128, 1024, 1024), (2, 512, 77, 129), (3, 64, 5, 40, 24), (2, 320, 64, 64)]
)
def test_published_sizes(dtype, layout, shape):
    x = layout(torch.randn(shape, device="cuda", dtype=dtype) * 2 + 1)
    weight, bias = torch.randn(2, shape[1], device="cuda", dtype=dtype)
    with backend("auto"), counting() as tally:
        y = group_norm(x, 32, weight, bias, 1e-6, activation="silu")
    assert_same_bits(y, F.silu(F.group_norm(x, 32, weight, bias, 1e-6)))
    assert tally.fused > 0 == tally.reasons.total()
    assert_agree(lambda: group_norm(x, 32), lambda: F.group_norm(x, 32))


@pytest.mark.gpu
def test_past_two_billion_elements():
    x = torch.randn(1, 128, 4100, 4100, device="cuda", dtype=torch.bfloat16)
    weight, bias = torch.randn(2, 128, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 2**31
    y = on_kernel(lambda: group_norm(x, 32, weight, bias))
    for own in (slice(0, 4), slice(124, 128)):
        assert_same_bits(y[:, own], F.group_norm(x[:, own], 1, weight[own], bias[own]))
