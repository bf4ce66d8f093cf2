import fractions
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.norm import Norm
from ditfuse.ops.row.call import RESIDUAL_MODULATE, RowCall, row_fields
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate
from ditfuse.runtime.choice import backend
from tests.support import tensors
from tests.support.bits import (
    as_on_gpu,
    assert_agree,
    assert_same_bits,
    on_kernel,
    on_reference,
    same_fields,
)
from tests.support.tensors import assert_fills_exactly, laid_out, maker, real_strides, values

C = 128
LAYER = Norm("layer")


def n(x):
    return F.layer_norm(x, [C], eps=1e-6)


@pytest.mark.parametrize(
    "shape",
    [(), (1,), (C,), (2, 1, 1, C), (2, 3, 1, C), (2, 3, 4, C), (2, 3, 4, 1)],
    ids=["scalar", "one", "channel", "sample", "frame", "token", "row"],
)
def test_parameters_broadcast(device, dtype, shape):
    make = maker(device, dtype)
    x, y, (gate, scale, shift) = make(2, 3, 4, C), make(2, 3, 4, C), make(3, *shape)
    assert_agree(lambda: modulate(x, scale, shift), lambda: x * (1 + scale) + shift)
    assert_agree(lambda: gated_residual(x, y, gate), lambda: x + gate * y)
    assert_agree(
        lambda: residual_modulate(x, y, gate, scale, shift, norm=LAYER),
        lambda: (x + gate * y, n(x + gate * y) * (1 + scale) + shift),
    )


def test_parameters_from_chunk(device, dtype):
    make = maker(device, dtype)
    x, (shift, scale, gate, *_) = make(2, 5, C), make(2, 1, 6 * C).chunk(6, -1)
    assert_agree(lambda: modulate(x, scale, shift, norm=LAYER), lambda: n(x) * (1 + scale) + shift)
    assert_agree(lambda: gated_residual(x, x, gate), lambda: x + gate * x)


@pytest.mark.parametrize("wide", [False, True], ids=["alike", "fp32 parameters"])
def test_addcmul_rounds_once(device, dtype, wide):
    x, y = maker(device, dtype)(2, 2, 5, C)
    gate, scale, shift = maker(device, torch.float32 if wide else dtype)(3, 2, 1, C)

    def eager():
        residual = torch.addcmul(x, gate, y).to(dtype)
        return residual, torch.addcmul(shift, n(residual), 1 + scale).to(dtype)

    assert_agree(lambda: gated_residual(x, y, gate, addcmul=True), lambda: eager()[0])
    assert_agree(
        lambda: residual_modulate(x, y, gate, scale, shift, norm=LAYER, addcmul=True), eager
    )


def test_a_parallel_branch_is_added_to_the_update_first(device, dtype):
    x, y, other, gate = maker(device, dtype)(4, 2, 5, C)
    call = row_fields(x, update=y, parallel=other, gate=gate, norm=LAYER)
    assert_agree(
        lambda: RESIDUAL_MODULATE(call, (None, None)),
        lambda: (r := x + gate * (y + other), n(r)),
    )


def test_an_fp32_stream_feeds_another_dtype(device, dtype):
    (x, gate, scale), y = maker(device, torch.float32)(3, 2, 5, C), maker(device, dtype)(2, 5, C)
    assert_agree(
        lambda: residual_modulate(x, y, gate, scale, norm=LAYER, out_dtype=dtype),
        lambda: (x + gate * y, (n(x + gate * y) * (1 + scale)).to(dtype)),
    )
    with pytest.raises(TypeError, match="out_dtype"):
        modulate(x, scale, out_dtype=torch.int32)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_norm_written_by_hand_with_a_weight_around_zero(device, dtype, rows):
    x, weight = maker(device, dtype)(rows, C), maker(device, torch.float32)(C)

    def eager():
        y = x.float()
        return (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight)).to(dtype)

    norm = Norm("rms_by_mean", weight=weight, plus_one=True)
    assert_agree(lambda: modulate(x, None, norm=norm), eager)


def test_a_weight_around_zero_rounds_in_its_own_dtype(device, dtype):
    x, (weight,) = maker(device, dtype)(5, C), maker(device, dtype)(1, C)
    assert_agree(
        lambda: modulate(x, None, norm=Norm("rms", weight=weight, plus_one=True)),
        lambda: F.rms_norm(x, [C], 1 + weight, 1e-6),
    )


def test_gemmas_norm_adds_its_one_in_fp32(device, dtype):
    x, (weight,) = maker(device, dtype)(5, C), maker(device, dtype)(1, C)

    def eager():
        y = x.float()
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (y * (1.0 + weight.float())).to(dtype)

    norm = Norm("rms_by_mean", weight=weight, plus_one="fp32")
    assert_agree(lambda: modulate(x, None, norm=norm), eager)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "rms", "plus_one": "fp32"},
        {"kind": "rms_by_mean", "plus_one": "fp16"},
        {"kind": "rms_by_mean", "plus_one": "fp32", "rounding": "before_weight"},
    ],
)
def test_an_unrounded_one_is_only_for_a_norm_written_by_hand(options):
    with pytest.raises(ValueError, match="plus_one"):
        Norm(**options)


def test_stages_can_be_left_out(device, dtype):
    x, y, scale = maker(device, dtype)(3, 4, C)
    assert_agree(lambda: modulate(x, scale), lambda: x * (1 + scale))
    assert_agree(lambda: modulate(x, scale, plus_one=False), lambda: x * scale)
    assert_agree(lambda: modulate(x, None, y), lambda: x + y)
    assert_agree(lambda: gated_residual(x, y), lambda: x + y)
    assert_agree(lambda: residual_modulate(x, y, None, None, norm=LAYER), lambda: (x + y, n(x + y)))


def test_a_result_is_never_its_input(device):
    x = torch.ones(2, C, device=device)
    for run in (on_kernel, on_reference):
        results = [x, run(lambda: modulate(x, None))]
        results += run(lambda: residual_modulate(x, x, None, None, norm=None))
        assert len({result.data_ptr() for result in results}) == 4


def test_numbers_are_fp32_and_do_not_widen(device, dtype):
    x = maker(device, dtype)(4, C)
    assert_agree(lambda: modulate(x, 0.3, 0.7), lambda: ((x * 1.3).float() + 0.7).to(dtype))
    assert_agree(lambda: gated_residual(x, x, 0.3), lambda: x + 0.3 * x)


@pytest.mark.gpu
def test_scalars_have_eagers_bits(dtype):
    x, scalar = maker("cuda", dtype)(4, C), torch.tensor(0.3, device="cuda")
    assert_agree(lambda: modulate(x, scalar, scalar), lambda: x * (1 + scalar) + scalar)
    assert_agree(lambda: modulate(x, 0.3, 0.7), lambda: x * (1 + 0.3) + 0.7)


def test_zeros_take_no_shortcut(device):
    x, zero = torch.ones(2, C, device=device), torch.zeros((), device=device)
    assert not on_kernel(lambda: modulate(x, zero, zero, plus_one=False)).any()


def test_fp32_parameters_and_tables(device, dtype):
    make = maker(device, dtype)
    (x, y, gate, scale, shift), table = make(5, 2, 3, C), make(3, C, dtype=torch.float32)

    def wan():
        residual = (x.float() + y * (table[0] + gate.float())).to(dtype)
        modulated = n(residual.float()) * (1 + (table[1] + scale.float())) + (
            table[2] + shift.float()
        )
        return residual, modulated.to(dtype)

    norm, tables = (
        Norm("layer", rounding="fp32"),
        dict(zip(("gate_table", "scale_table", "shift_table"), table)),
    )
    assert_agree(lambda: residual_modulate(x, y, gate, scale, shift, norm=norm, **tables), wan)


def test_normalised_update(device, dtype):
    make = maker(device, dtype)
    x, y, gate, weight = make(16, C), make(16, C), make(C), make(C)
    norm = Norm("rms", 1e-5, weight, rounding="before_weight")

    def u(z):
        return (z * torch.rsqrt(z.float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(dtype) * weight

    assert_agree(lambda: gated_residual(x, y, gate, update_norm=norm), lambda: x + gate * u(y))
    assert_agree(
        lambda: residual_modulate(x, y, gate, gate, norm=norm, update_norm=norm),
        lambda: (x + gate * u(y), u(x + gate * u(y)) * (1 + gate)),
    )


@pytest.mark.parametrize("index_dtype", [torch.uint8, torch.int32, torch.int64])
def test_index_picks_rows(device, dtype, index_dtype):
    make = maker(device, dtype)
    x, (gate, scale, shift) = make(2, 7, C), make(4, 3 * C).chunk(3, -1)
    i = torch.randint(4, (2, 7), device=device)
    assert_agree(
        lambda: residual_modulate(x, x, gate, scale, shift, norm=LAYER, index=i.to(index_dtype)),
        lambda: (x + gate[i] * x, n(x + gate[i] * x) * (1 + scale[i]) + shift[i]),
    )


@pytest.mark.cpu_only("an assertion on a GPU ends its process")
@pytest.mark.parametrize("run", [on_kernel, on_reference])
@pytest.mark.parametrize("bad", [2, -1, 2**32, 2**40])
def test_an_index_out_of_range_raises(run, bad):
    x, rows, index = torch.ones(3, C).half(), torch.ones(2, C).half(), torch.tensor([0, bad, 1])
    with pytest.raises(IndexError, match="out of range"):
        run(lambda: modulate(x, rows, index=index))
    with pytest.raises(IndexError, match="out of range"):
        run(lambda: gated_residual(x, x, rows, index=index, out=x))
    assert (x == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", "torch"])
def test_an_index_out_of_range_stops_a_gpu_as_pytorchs_does_without_a_wait(name):
    code = """
import torch, ditfuse
x, index = torch.ones(3, 64, device="cuda"), torch.zeros(3, dtype=torch.long, device="cuda")
with ditfuse.counting() as counts:
    ditfuse.modulate(x, x[:1], index=index)
index += 1
torch.cuda.set_sync_debug_mode("error")
y = ditfuse.modulate(x, x[:1], index=index) if counts.fused else x[:1].index_select(0, index)
print("fused", counts.fused, flush=True)
torch.cuda.set_sync_debug_mode("default")
y.cpu()
"""
    environment = os.environ | {"DITFUSE_BACKEND": name}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert f"fused {int(name == 'auto')}" in done.stdout, done.stderr
    assert done.returncode and "device-side assert triggered" in done.stderr


@given(st.data(), tensors.DTYPES, tensors.VALUES, tensors.LAYOUTS)
@pytest.mark.each_triton
def test_any_shape_and_layout(device, data, dtype, kind, out_layout):
    draw = data.draw
    norm, update_norm = (draw(st.sampled_from([None, LAYER, Norm("rms")])) for _ in range(2))
    reduces = norm or update_norm
    width = draw(st.sampled_from([8, 72, 520] if reduces else [1, 7, 72, 1027]))
    shape = (*draw(st.lists(st.integers(1, 3), max_size=4)), width)
    layouts = tensors.ROW_LAYOUTS if reduces else tensors.LAYOUTS
    x, update = (laid_out(values(shape, dtype, device, kind), draw(layouts)) for _ in range(2))

    def parameter():
        own = [
            draw(st.sampled_from([1, size])) for size in shape[draw(st.integers(0, len(shape))) :]
        ]
        tensor = values(own, draw(st.sampled_from([dtype, torch.float32])), device)
        return draw(st.sampled_from([laid_out(tensor, draw(tensors.LAYOUTS)), None, -0.25]))

    parameters = parameter(), parameter(), parameter()
    assert_fills_exactly(
        lambda out: residual_modulate(
            x, update, *parameters, norm=norm, update_norm=update_norm, out=out
        ),
        out_layout,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, i: modulate(x, x[:, 0]),
            ValueError,
            r"scale has shape \[2, 8\]; .* \[2, 3, 8\]",
        ),
        (lambda x, i: modulate(x[0], x), ValueError, r"scale has shape \[2, 3, 8\]"),
        (lambda x, i: modulate(x, x, x.int()), TypeError, "shift has dtype torch.int32"),
        (lambda x, i: modulate(x, "1"), TypeError, "scale is a str; expected a tensor"),
        (lambda x, i: modulate(x, x, norm=torch.nn.LayerNorm(8)), TypeError, "norm is a LayerNorm"),
        (
            lambda x, i: modulate(x, x[0], index=i.float()),
            TypeError,
            "index has dtype torch.float32",
        ),
        (
            lambda x, i: modulate(x, x[0], index=i[0]),
            ValueError,
            r"index has shape \[3\]; .* \[2, 3\]",
        ),
        (
            lambda x, i: modulate(x, x[0], x[0, :2], index=i),
            ValueError,
            r"shift has shape \[2, 8\]",
        ),
        (lambda x, i: modulate(x, x, index=i), ValueError, r"scale has shape \[2, 3, 8\]; .*N, C"),
        (
            lambda x, i: modulate(x, 1.0, index=i),
            ValueError,
            "index is given; expected a parameter",
        ),
        (lambda x, i: modulate(x, None, scale_table=x), ValueError, "scale_table is given"),
        (lambda x, i: gated_residual(x, x[:, :2]), ValueError, r"update has shape \[2, 2, 8\]"),
        (lambda x, i: gated_residual(x, None), TypeError, "update is a NoneType"),
        (
            lambda x, i: residual_modulate(x, x, x, x, norm=None, out=x),
            TypeError,
            "expected a pair",
        ),
    ],
)
@pytest.mark.parametrize("mode", ["triton", "torch"])
def test_bad_input(device, mode, call, error, message):
    with backend(mode), pytest.raises(error, match=message):
        call(
            torch.ones(2, 3, 8, device=device), torch.zeros(2, 3, dtype=torch.int64, device=device)
        )


@pytest.mark.parametrize("number", [np.float32, np.float64, np.float16, fractions.Fraction])
def test_numbers_of_other_types(device, number):
    x = maker(device, torch.bfloat16)(4, C)
    expected = on_kernel(lambda: modulate(x, 0.5, 3, norm=Norm("rms", 0.25)))
    assert_agree(
        lambda: modulate(x, number(0.5), np.int64(3), norm=Norm("rms", number(0.25))),
        lambda: expected,
    )


def test_a_flag_that_changes_in_place(device):
    x, flag = torch.ones(2, C, device=device), torch.tensor(True)
    assert on_kernel(lambda: modulate(x, x, plus_one=flag))[0, 0] == 2
    assert on_kernel(lambda: modulate(x, x, plus_one=flag.logical_not_()))[0, 0] == 1


@given(st.data())
def test_as_eager_broadcasts_promotes_and_keeps_strides(device, data):
    def tensor(tokens, layouts=("dense",)):
        shape = (data.draw(st.sampled_from([1, 2])), tokens, C)
        made = values(shape, data.draw(tensors.DTYPES), device)
        return laid_out(made, data.draw(st.sampled_from(layouts)))

    x, update = tensor(3, ("dense", "permuted", "permuted rows")), tensor(3)
    gate, scale, shift = tensor(1), tensor(1), tensor(3)
    call = row_fields(
        x, update=update, gate=gate, norm=LAYER, scale=scale, shift=shift, as_eager=True
    )
    residual = x + gate * update
    with as_on_gpu():
        expected = residual, n(residual) * (1 + scale) + shift
    for run in (on_kernel, on_reference):
        results = run(lambda: RESIDUAL_MODULATE(call, (None, None)))
        assert_same_bits(results, expected)
        assert list(map(real_strides, results)) == list(map(real_strides, expected))


def test_the_fields_are_in_the_classs_order():
    names = ["x", "update", "gate", "scale", "shift", "gate_table", "scale_table", "shift_table"]
    given = dict(zip(names, torch.ones(8, 1))) | {"numbers": "gate", "dtype": torch.half}
    index, weight, bias, update_weight, update_bias = torch.ones(5, 1)
    norms = {
        "norm": Norm("rms", 0.5, weight, bias, "fp32", 3),
        "update_norm": Norm("layer", 0.25, update_weight, update_bias, "output", 4),
    }
    named = RowCall(
        **given, picks=index, kind="rms", eps=0.5, weight=weight, bias=bias, rounding="fp32",
        width=3, update_kind="layer", update_eps=0.25, update_weight=update_weight,
        update_bias=update_bias, update_rounding="output", update_width=4,
    )  # fmt: skip
    for flag in ("modulated", "plus_one", "clip", "as_eager"):
        flipped = {flag: not getattr(named, flag)}
        made = row_fields(**given, **norms, **flipped, index=index)
        assert same_fields(made, named._replace(**flipped))
