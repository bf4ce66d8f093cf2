import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.norm import Norm
from ditfuse.ops.reduction import TOO_WIDE, WIDEST
from ditfuse.ops.row.modulate import modulate, residual_modulate
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support import tensors
from tests.support.bits import assert_agree, assert_same_bits, on_kernel, on_reference
from tests.support.tensors import assert_fills_exactly, laid_out, maker, values


@pytest.mark.parametrize("width", [64, 72, 128, 1536, 2432, 3840])
@pytest.mark.usefixtures("release")
def test_norms_have_torchs_bits(device, dtype, width):
    make = maker(device, dtype)
    x, weight, bias = make(3, width) + 0.5, make(width), make(width)
    assert_agree(
        lambda: layer_norm(x, weight, bias), lambda: F.layer_norm(x, [width], weight, bias)
    )
    assert_agree(lambda: rms_norm(x, weight), lambda: F.rms_norm(x, [width], weight, 1e-6))


@pytest.mark.parametrize("rounding", ["output", "before_weight", "fp32"])
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("parameters", ["", "weight", "bias", "weight bias", "fp32 weight bias"])
@pytest.mark.one_triton
def test_every_form_of_norm(device, dtype, kind, rounding, parameters):
    make = maker(device, dtype)
    x, scale = make(16, 128), make(128)
    wide = torch.float32 if "fp32" in parameters else dtype
    weight, bias = (make(128, dtype=wide) if n in parameters else None for n in ("weight", "bias"))
    assert_agree(lambda: modulate(x, scale, norm=Norm(kind, 1e-5, weight, bias, rounding)))


def test_norm_of_a_module_has_its_bits(device, dtype):
    from diffusers.models.normalization import FP32LayerNorm, RMSNorm

    x = maker(device, dtype)(2, 8, 128) * 1e-3
    for module in (
        torch.nn.LayerNorm(128),
        torch.nn.LayerNorm(128, elementwise_affine=False),
        torch.nn.RMSNorm(128),
        RMSNorm(128, 1e-5),
        RMSNorm(128, 1e-5, bias=True),
        RMSNorm(128, 1e-5, elementwise_affine=False),
        FP32LayerNorm(128),
    ):
        for parameter in module.to(device, dtype).requires_grad_(False).parameters():
            parameter.normal_()
        assert_agree(lambda m=module: modulate(x, None, norm=Norm.of(m)), lambda m=module: m(x))


def test_padding_is_not_in_the_statistics(device):
    result = on_kernel(lambda: layer_norm(torch.tensor([1.0, 2.0, 3.0], device=device)))
    assert result.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


@pytest.mark.parametrize("width", [8, 72, 128, 164, 256, 512])
def test_huge_and_tiny_rows(device, width):
    x = torch.tensor([1e30, 1e19, 1e-20, 1e-40, 0.0, -0.0], device=device)[:, None].repeat(1, width)
    assert_agree(lambda: layer_norm(x, eps=1e-6))
    assert_agree(lambda: rms_norm(x, eps=0.0))


@pytest.mark.usefixtures("auto_has_kernels")
def test_a_row_too_wide_takes_the_reference(device):
    x = maker(device, torch.bfloat16)(2, 2 * WIDEST)
    with counting() as tally:
        assert_same_bits(layer_norm(x), F.layer_norm(x, x.shape[-1:]))
    assert (tally.fused, tally.reasons) == (0, {f"norm: {TOO_WIDE}": 1})
    with backend("triton"), pytest.raises(RuntimeError, match="rows wider than"):
        layer_norm(x)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 130, 1001, 1024, 8192, WIDEST])
def test_auto_has_eagers_bits_where_the_order_is_unusual(dtype, width):
    make = maker("cuda", dtype)
    misaligned, transposed = make(64 * width + 1)[1:].view(64, width), make(width, 64).T
    for x in (make(64, width), make(3, width), misaligned, transposed):
        for norm in (Norm("layer"), Norm("rms"), Norm("rms", rounding="before_weight")):
            with backend("torch"):
                expected = modulate(x, x, norm=norm)
            assert_same_bits(modulate(x, x, norm=norm), expected)
            both = functools.partial(residual_modulate, x, x, None, x, norm=norm)
            assert_same_bits(both(out=(torch.empty_like(x), None)), on_reference(both))


@given(
    st.lists(st.integers(1, 4), max_size=3),
    st.sampled_from([4, 20, 72, 128, 164, 516, 1152]),
    st.sampled_from(["layer", "rms"]),
    st.sampled_from(["output", "before_weight", "fp32"]),
    tensors.DTYPES,
    tensors.VALUES,
    tensors.ROW_LAYOUTS,
    tensors.LAYOUTS,
)
@pytest.mark.each_triton
def test_any_shape_and_layout(device, rows, width, kind, rounding, dtype, data, layout, out_layout):
    x = laid_out(values((*rows, width), dtype, device, data), layout)
    norm = Norm(kind, 1e-6, values((width,), dtype, device), None, rounding)
    assert_fills_exactly(lambda out: modulate(x, None, norm=norm, out=out), out_layout)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: layer_norm(x, x[0, :4]), ValueError, r"weight has shape \[4\]; expected \[8\]"),
        (lambda x: layer_norm(x, None, x), ValueError, r"bias has shape \[2, 8\]; expected \[8\]"),
        (lambda x: rms_norm(x.long()), TypeError, "x has dtype torch.int64; expected"),
        (lambda x: rms_norm(x[0, 0]), ValueError, "x has shape .*; expected 1 or more axes"),
        (lambda x: rms_norm(x, eps=-1.0), ValueError, "eps is -1.0"),
        (lambda x: rms_norm([1.0]), TypeError, "x is a list; expected a tensor"),
        (
            lambda x: modulate(
                x, None, norm=Norm.of(torch.nn.RMSNorm(16, elementwise_affine=False))
            ),
            ValueError,
            "norm.width is 16; expected 8",
        ),
        (lambda x: Norm("batch"), ValueError, "kind is 'batch'; expected one of 'layer', 'rms'"),
        (lambda x: Norm.of(torch.nn.GroupNorm(2, 8)), TypeError, "module is a GroupNorm"),
        (lambda x: Norm.of(torch.nn.LayerNorm([2, 8])), ValueError, "expected a single axis"),
    ],
)
@pytest.mark.parametrize("mode", ["triton", "torch"])
def test_bad_input(device, mode, call, error, message):
    with backend(mode), pytest.raises(error, match=message):
        call(torch.ones(2, 8, device=device))
