import inspect

import pytest
import torch
import torch.nn.functional as F

from ditfuse.compat import sglang
from tests.support.bits import assert_agree, assert_same_bits, on_kernel
from tests.support.tensors import maker

_NORM = (
    "x weight bias residual x1 weight1 bias1 eps dropout_p rowscale prenorm residual_in_fp32 "
    "zero_centered_weight"
)
_SELECT = "weight bias scale0 shift0 gate0 scale1 shift1 gate1 index eps"
PARAMETERS = {  # As in SGLang 0.5.9, and the first two as in 1.0.1.
    "fuse_layernorm_scale_shift_gate_select01_kernel": f"x {_SELECT}",
    "fuse_residual_layernorm_scale_shift_gate_select01_kernel": (
        f"x residual residual_gate {_SELECT}"
    ),
    "fuse_scale_shift_kernel": "x scale shift scale_constant block_l block_c",
    "fuse_scale_shift_gate_select01_kernel": (
        "x scale0 shift0 gate0 scale1 shift1 gate1 index block_l block_c"
    ),
    "apply_rotary_embedding": "x cos sin interleaved",
    "triton_one_pass_rms_norm": "x w eps",
    "norm_infer": "x weight bias eps is_rms_norm out",
    "layer_norm_fn": f"{_NORM} is_rms_norm return_dropout_mask out_dtype out residual_out",
    "rms_norm_fn": f"{_NORM} return_dropout_mask out_dtype out residual_out",
}


@pytest.fixture
def make(device):
    return maker(device, torch.bfloat16)


def rms(x, weight=None):
    return F.rms_norm(x, [64], weight, 1e-6)


def test_signatures():
    assert {
        name: " ".join(inspect.signature(getattr(sglang, name)).parameters)
        for name in sglang.__all__
    } == PARAMETERS


@pytest.mark.parametrize("constant", [1.0, 0, 0.5])
@pytest.mark.parametrize(
    "shape", [(), (1,), (2, 64), (1, 64), (2, 1, 64), (2, 6, 64), (2, 3, 1, 64)]
)
def test_scale_shift(make, shape, constant):
    x, (scale, shift) = make(2, 6, 64), make(2, *shape)

    def spread(p):
        return (
            p[:, None]
            if p.dim() == 2
            else p[:, :, 0].repeat_interleave(2, 1)
            if p.dim() == 4
            else p
        )

    assert_agree(
        lambda: sglang.fuse_scale_shift_kernel(x, scale, shift, constant, block_l=7),
        lambda: x * (constant + spread(scale)) + spread(shift),
    )


def test_zero_scalars_take_no_shortcut(make):
    zero = make(1) * 0
    assert not on_kernel(lambda: sglang.fuse_scale_shift_kernel(make(1, 2, 8), zero, zero, 0)).any()


def test_select01(make):
    x, sets, index = make(2, 6, 64), make(2, 3, 2, 64), (make(2, 6) > 0).int() * 3
    scale, shift, gate = torch.where(
        index[..., None] != 0, sets[1, :, :, None], sets[0, :, :, None]
    )
    assert_agree(
        lambda: sglang.fuse_scale_shift_gate_select01_kernel(x, *sets[0], *sets[1], index),
        lambda: (x * (1 + scale) + shift, gate),
    )


@pytest.mark.parametrize("shape", [(5, 3, 64), (2, 5, 3, 64)])
def test_rotary_pairs_are_always_adjacent(make, shape):
    x, (cos, sin) = make(*shape), make(2, 5, 32, dtype=torch.float32)
    a, b, c, s = x[..., 0::2].float(), x[..., 1::2].float(), cos[:, None], sin[:, None]

    def eager():
        return (
            torch.stack([torch.addcmul(a * c, -s, b), torch.addcmul(b * c, s, a)], -1)
            .flatten(-2)
            .to(x.dtype)
        )

    for arguments in (
        (cos, sin, False),
        (cos, sin, True),
        (cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1), True),
        (cos.repeat(1, 2), sin.repeat(1, 2), False),
    ):
        assert_agree(
            lambda arguments=arguments: sglang.apply_rotary_embedding(x, *arguments), eager
        )


def test_plain_norms(make):
    x, (w, b), out = make(5, 64), make(2, 64), make(5, 64)
    assert_agree(lambda: sglang.triton_one_pass_rms_norm(x, w), lambda: rms(x, w))
    assert_agree(lambda: sglang.rms_norm_fn(x, None, None), lambda: rms(x))
    assert_agree(
        lambda: sglang.norm_infer(x, w, b, 1e-3), lambda: F.layer_norm(x, [64], w, b, 1e-3)
    )
    assert_agree(
        lambda: sglang.norm_infer(x, w, b, 1e-6, True),
        lambda: (rms(x.float(), w.float()) + b).to(x.dtype),
    )
    assert on_kernel(lambda: sglang.norm_infer(x, w, None, 1e-6, True, out)) is out
    assert_agree(lambda: sglang.rms_norm_fn(x, w, None), lambda: out)


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32])
def test_residual_and_its_buffers(make, residual_dtype):
    x, residual, w = make(2, 3, 64), make(2, 3, 64, dtype=residual_dtype), make(64)
    total = x + residual
    assert_agree(
        lambda: sglang.rms_norm_fn(x, w, None, residual),
        lambda: (rms(total, w.to(total.dtype)).to(x.dtype), total),
    )
    expected = on_kernel(lambda: sglang.rms_norm_fn(x, w, None, residual))
    y, stored = on_kernel(
        lambda: sglang.rms_norm_fn(x, w, None, residual, out=x, residual_out=residual)
    )
    assert y is x and stored is residual
    assert_same_bits((x, residual), expected)


def test_residual_out_without_a_residual(make):
    x, buffer = make(3, 64), make(3, 64, dtype=torch.float32)
    assert_agree(
        lambda: sglang.rms_norm_fn(x, None, None, residual_out=buffer),
        lambda: rms(x.float()).to(x.dtype),
    )
    assert_same_bits(buffer, x.float())


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.view_as(x)], ids=["itself", "a view"])
def test_prenorm_returns_the_sum_even_in_place(make, alias):
    x = make(3, 64)
    expected = on_kernel(lambda: sglang.layer_norm_fn(x, None, None)), x.clone()
    assert_same_bits(
        on_kernel(lambda: sglang.layer_norm_fn(x, None, None, prenorm=True, out=alias(x))), expected
    )


def test_rare_arguments(make):
    x, x1, (w, w1), rowscale = make(3, 64), make(3, 64), make(2, 64), make(3)
    total = x.float() * rowscale[:, None] + x1
    options = {"x1": x1, "weight1": w1, "rowscale": rowscale, "out_dtype": torch.float16}
    flags = dict.fromkeys(("prenorm", "residual_in_fp32", "zero_centered_weight"), True)
    assert_agree(
        lambda: sglang.rms_norm_fn(x, w, None, **options, **flags),
        lambda: (*(rms(total, weight.float() + 1).half() for weight in (w, w1)), total),
    )


def test_dropout(make):
    x = make(64, 64)
    _, total, kept, no_x1 = on_kernel(
        lambda: sglang.layer_norm_fn(
            x, None, None, dropout_p=0.75, prenorm=True, return_dropout_mask=True
        )
    )
    assert no_x1 is None and 0.2 < kept.float().mean() < 0.3
    assert_same_bits(total, torch.where(kept, 4 * x, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sglang.fuse_scale_shift_kernel(x[0], x, x), r"expected \[B, L, C\]"),
        (lambda x: sglang.fuse_scale_shift_kernel(x, x[:, :4, None], x[:, :4, None]), "4 frames"),
        (
            lambda x: sglang.fuse_scale_shift_gate_select01_kernel(x, *[x[0]] * 6, x[..., 0]),
            "scale0 has shape",
        ),
        (lambda x: sglang.apply_rotary_embedding(x[None], x[0, :0], x[0, :0]), "0 tokens"),
        (lambda x: sglang.layer_norm_fn(x, None, None, x[0]), "residual has shape"),
        (lambda x: sglang.layer_norm_fn(x, None, None, dropout_p=1), "dropout_p is 1"),
    ],
)
def test_bad_input(make, call, message):
    with pytest.raises(ValueError, match=message):
        call(make(2, 6, 8))


def test_layernorm_select01_and_its_residual_twin(make):
    (x, residual, residual_gate), (w, b) = make(3, 2, 6, 64), make(2, 64)
    sets, index = make(2, 3, 2, 64), (make(2, 6) > 0).int()
    scale, shift, gate = torch.where(
        index[..., None] != 0, sets[1, :, :, None], sets[0, :, :, None]
    )
    total, rest = residual + residual_gate * x, (*sets[0], *sets[1], index, 1e-3)
    assert_agree(
        lambda: sglang.fuse_layernorm_scale_shift_gate_select01_kernel(x, w, b, *rest),
        lambda: (F.layer_norm(x, [64], w, b, 1e-3) * (1 + scale) + shift, gate),
    )
    assert_agree(
        lambda: sglang.fuse_residual_layernorm_scale_shift_gate_select01_kernel(
            x, residual, residual_gate, None, None, *rest
        ),
        lambda: (F.layer_norm(total, [64], eps=1e-3) * (1 + scale) + shift, total, gate),
    )


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("shape", [(9, 32), (5, 1, 32), (9, 1, 32), (9, 1, 64)])
def test_rotary_tables_that_are_longer_or_have_a_head_axis(make, batch, shape):
    x, (cos, sin) = make(batch, 5, 3, 64), make(2, *shape, dtype=torch.float32)
    plain = [table.flatten(1)[:5, :32] for table in (cos, sin)]
    assert_same_bits(
        on_kernel(lambda: sglang.apply_rotary_embedding(x, cos, sin)),
        on_kernel(lambda: sglang.apply_rotary_embedding(x, *plain)),
    )
