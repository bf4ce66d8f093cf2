import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.head.call import QKV_NORM_ROPE, HeadCall, head_fields
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support import tensors
from tests.support.bits import assert_agree, assert_same_bits, on_kernel, on_reference, same_fields
from tests.support.tensors import assert_fills_exactly, laid_out, maker, values


def turn(x, cos, sin):
    """Adjacent pairs and full-width `[S, d]` tables."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    swapped = torch.stack([-b, a], -1).flatten(-2)
    return (x * cos[:, None] + swapped * sin[:, None]).to(x.dtype)


@pytest.mark.parametrize(
    ("pairing", "expected"), [("adjacent", [-2, 1, -4, 3]), ("half", [-3, -4, 1, 2])]
)
@pytest.mark.parametrize("run", [on_kernel, on_reference])
def test_pairing(device, run, pairing, expected):
    x, zero = torch.tensor([[[1.0, 2, 3, 4]]], device=device), torch.zeros(1, 2, device=device)
    assert run(lambda: apply_rope(x, Rope(zero, zero + 1, pairing))).flatten().tolist() == expected


@pytest.mark.parametrize("fp32_tables", [True, False])
def test_full_width_and_compact_tables(device, dtype, fp32_tables):
    make = maker(device, dtype)
    x, (cos, sin) = make(2, 5, 3, 64), make(2, 5, 64, dtype=torch.float32 if fp32_tables else dtype)
    assert_agree(lambda: apply_rope(x, Rope(cos, sin)), lambda: turn(x, cos, sin))
    cos, sin = cos[:, 0::2], sin[:, 1::2]
    doubled = [table.repeat_interleave(2, -1) for table in (cos, sin)]
    assert_agree(lambda: apply_rope(x, Rope(cos, sin)), lambda: turn(x, *doubled))


def test_complex_table_per_sample(device, dtype):
    x, freqs = maker(device, dtype)(2, 5, 3, 64), values((2, 5, 32), torch.complex64, device).conj()
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    assert_agree(
        lambda: apply_rope(x, Rope.from_complex(freqs)),
        lambda: torch.view_as_real(pairs * freqs[:, :, None]).flatten(-2).to(dtype),
    )


def test_half_pairs_with_a_table_per_head_and_addcmul(device, dtype):
    make = maker(device, dtype)
    x, (cos, sin) = make(2, 5, 3, 64), make(2, 2, 5, 3, 32, dtype=torch.float32)
    a, b = x.float().chunk(2, -1)
    assert_agree(
        lambda: apply_rope(x, Rope(cos, sin, "half", rounding="addcmul")),
        lambda: torch.cat([torch.addcmul(a * cos, -sin, b), torch.addcmul(b * cos, sin, a)], -1).to(
            dtype
        ),
    )


def test_partial_rotation_of_head_major_data(device, dtype):
    make = maker(device, dtype)
    x, (cos, sin) = make(2, 3, 5, 72).transpose(1, 2), make(2, 5, 48)
    assert_agree(
        lambda: apply_rope(x, Rope(cos, sin, rotary_dim=48)),
        lambda: torch.cat([turn(x[..., :48], cos, sin), x[..., 48:]], -1),
    )


def test_a_shared_table_serves_a_larger_batch(device):
    make = maker(device, torch.bfloat16)
    q, rope = make(1, 7, 4, 64).repeat(2, 1, 1, 1), Rope(*make(2, 1, 7, 32))
    for result in on_kernel(lambda: qk_norm_rope(q, q, rope=rope)):
        assert_same_bits(result[1], result[0])


@pytest.mark.parametrize(("heads", "size"), [(6, 128), (24, 128), (6, 72)])
@pytest.mark.parametrize("across", [False, True], ids=["per head", "across heads"])
def test_qk_norm_with_fewer_k_heads(device, dtype, across, heads, size):
    make = maker(device, dtype)
    q, k, (cos, sin) = make(3, heads, size), make(3, 2, size), make(2, 3, size, dtype=torch.float32)
    q_weight, k_weight = (make(x.shape[1] * size if across else size) for x in (q, k))

    def eager(x, weight):
        normed = F.rms_norm(x.reshape(3, -1, len(weight)), weight.shape, weight, 1e-6)
        return turn(normed.view(x.shape), cos, sin)

    norms = {"q_norm": Norm("rms", weight=q_weight), "k_norm": Norm("rms", weight=k_weight)}
    assert_agree(
        lambda: qk_norm_rope(q, k, rope=Rope(cos, sin), **norms),
        lambda: (eager(q, q_weight), eager(k, k_weight)),
    )


def test_in_place_within_a_fused_projection(device, dtype):
    make = maker(device, dtype)
    q, k, v = make(2, 9, 3, 4, 64).unbind(2)
    options = {"q_norm": Norm("rms"), "rope": Rope(*make(2, 9, 32), "half")}
    expected = (*on_reference(lambda: qk_norm_rope(q, k, **options)), v.clone())
    on_kernel(lambda: qk_norm_rope(q, k, out=(q, k), **options))
    assert_same_bits((q, k, v), expected)


@given(st.data(), tensors.DTYPES, tensors.VALUES, tensors.LAYOUTS)
@pytest.mark.each_triton
def test_any_shape_and_layout(device, data, dtype, kind, out_layout):
    draw = data.draw
    batch, tokens, heads = (draw(st.integers(1, most)) for most in (2, 5, 9))
    size = draw(st.sampled_from([8, 24, 64, 72, 128]))
    width = draw(st.sampled_from([size, size // 2]))
    rounding = draw(st.sampled_from(["products", "cast", "addcmul", "complex"]))
    entries = width // 2 if rounding == "complex" else draw(st.sampled_from([width, width // 2]))
    axes = draw(st.sampled_from([(tokens,), (batch, tokens), (1, tokens, heads), (batch, 1, 1)]))
    tables = values((2, *axes, entries), draw(st.sampled_from([dtype, torch.float32])), device)
    pairing = draw(st.sampled_from(["adjacent", "half"]))
    rope = Rope(*(laid_out(t, draw(tensors.LAYOUTS)) for t in tables), pairing, width, rounding)

    def norm():
        weight, bias = values((2, draw(st.sampled_from([size, heads * size]))), dtype, device)
        how = draw(st.sampled_from(["output", "before_weight", "fp32"]))
        return draw(
            st.sampled_from(
                [Norm("rms", 1e-6, weight, None, how), Norm("layer", 1e-6, weight, bias, how), None]
            )
        )

    q, k = (
        laid_out(
            values((batch, tokens, heads, size), dtype, device, kind), draw(tensors.ROW_LAYOUTS)
        )
        for _ in "qk"
    )
    options = {
        "q_norm": norm(),
        "k_norm": norm(),
        "rope": draw(st.sampled_from([rope, rope, None])),
    }
    assert_fills_exactly(lambda out: qk_norm_rope(q, k, out=out, **options), out_layout)


def ones(x, *shape):
    return Rope(x.new_ones(shape), x.new_ones(shape))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: apply_rope(x, ones(x, 12, 8)), ValueError, "12 tokens; expected 16"),
        (lambda x: qk_norm_rope(x, x, rope=ones(x, 20, 8)), ValueError, "20 tokens; expected 16"),
        (lambda x: apply_rope(x, ones(x, 3, 16, 8)), ValueError, "3 samples; expected 2"),
        (lambda x: qk_norm_rope(x, x[:, :, :2], rope=ones(x, 1, 16, 4, 8)), ValueError, "like k"),
        (lambda x: apply_rope(x, ones(x, 16, 6)), ValueError, "width 6; expected 4 or 8"),
        (
            lambda x: apply_rope(x[..., :7], ones(x, 16, 7)),
            ValueError,
            "head size 7; expected an even",
        ),
        (lambda x: apply_rope(x, Rope(x, x, rotary_dim=10)), ValueError, "rotary_dim is 10"),
        (lambda x: apply_rope(x, Rope(x, x[0])), ValueError, r"rope.sin has shape \[16, 4, 8\]"),
        (lambda x: apply_rope(x[0, 0], ones(x, 4, 8)), ValueError, r"x has shape \[4, 8\]"),
        (lambda x: apply_rope(x, (x, x)), TypeError, "rope is a tuple; expected a Rope"),
        (lambda x: qk_norm_rope(x, x.half()), TypeError, "k has dtype torch.float16"),
        (lambda x: qk_norm_rope(x, x[:, :9]), ValueError, r"k has shape \[2, 9, 4, 8\]"),
        (
            lambda x: qk_norm_rope(x, x, k_norm=Norm("rms", weight=x.new_ones(5))),
            ValueError,
            "k_norm.weight",
        ),
        (lambda x: qk_norm_rope(x, x + 1, out=(None, x)), ValueError, r"out\[1\] overlaps q"),
        (lambda x: Rope(x, x, "interleaved"), ValueError, "pairing is 'interleaved'"),
        (lambda x: Rope.from_complex(x), TypeError, "freqs has dtype torch.float32"),
    ],
)
@pytest.mark.parametrize("mode", ["triton", "torch"])
def test_bad_input(device, mode, call, error, message):
    with backend(mode), pytest.raises(error, match=message):
        call(torch.ones(2, 16, 4, 8, device=device))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(("heads", "k_heads", "size"), [(4, 2, 128), (8, 3, 32), (16, 2, 8)])
def test_a_norm_across_fewer_heads_than_the_tile_holds(device, kind, heads, k_heads, size):
    make = maker(device, torch.float32)
    q, k, weight = make(1, 5, heads, size), make(1, 5, k_heads, size) + 1, make(k_heads * size)
    eager = {"layer": F.layer_norm, "rms": F.rms_norm}[kind]
    assert_agree(
        lambda: qk_norm_rope(q, k, k_norm=Norm(kind, weight=weight)),
        lambda: (q, eager(k.flatten(2), weight.shape, weight, eps=1e-6).view(k.shape)),
    )


@pytest.mark.parametrize("kind", [torch.nn.RMSNorm, torch.nn.LayerNorm])
def test_a_module_without_a_weight_keeps_its_width(device, dtype, kind):
    x, module = maker(device, dtype)(3, 2, 8), kind(16, elementwise_affine=False)
    assert_agree(
        lambda: qk_norm_rope(x, x, q_norm=Norm.of(module))[0],
        lambda: module(x.flatten(1)).view(x.shape),
    )
    with pytest.raises(ValueError, match=r"q_norm\.width is 16; expected 4"):
        qk_norm_rope(x[..., :4], x[..., :4], q_norm=Norm.of(module))


def test_a_norm_across_odd_heads_is_two_kernels_and_no_fallback(device):
    make = maker(device, torch.bfloat16)
    x, norm, rope = make(3, 2, 72), Norm("rms", weight=make(144)), Rope(*make(2, 3, 36))
    with backend("triton"), counting() as tally:
        apply_rope(x, rope, norm=norm)
    assert (tally.fused, tally.reasons) == (2, {})


@pytest.mark.parametrize("number", [np.int64, torch.tensor])
def test_a_rotary_dim_of_another_type(device, number):
    make = maker(device, torch.bfloat16)
    x, (cos, sin) = make(5, 2, 64), make(2, 5, 20)
    expected = torch.cat(
        [on_kernel(lambda: apply_rope(x[..., :40], Rope(cos, sin))), x[..., 40:]], 2
    )
    assert_agree(lambda: apply_rope(x, Rope(cos, sin, rotary_dim=number(40))), lambda: expected)


def test_v_is_copied_along(device, dtype):
    make = maker(device, dtype)
    (q, k, v), options = (
        make(2, 5, 3, 4, 64).unbind(2),
        {"q_norm": Norm("rms"), "rope": Rope(*make(2, 5, 32))},
    )
    call = head_fields(q, k, v, **options)
    assert_fills_exactly(lambda out: QKV_NORM_ROPE(call, out or (None,) * 3), "padded")
    assert_agree(
        lambda: QKV_NORM_ROPE(call, (None,) * 3),
        lambda: (*on_reference(lambda: qk_norm_rope(q, k, **options)), v),
    )


def test_the_fields_are_in_the_classs_order():
    q, k, v, cos, sin, q_weight, q_bias, k_weight, k_bias = torch.ones(9, 1)
    made = head_fields(
        q, k, v, dtype=torch.half, rope=Rope(cos, sin, "half", 2, "addcmul"),
        q_norm=Norm("rms", 0.5, q_weight, q_bias, "fp32", 3),
        k_norm=Norm("layer", 0.25, k_weight, k_bias, "output", 4),
    )  # fmt: skip
    named = HeadCall(
        q=q, k=k, v=v, dtype=torch.half, cos=cos, sin=sin, pairing="half", rotary_dim=2,
        rounding="addcmul", q_kind="rms", q_eps=0.5, q_weight=q_weight, q_bias=q_bias,
        q_rounding="fp32", q_width=3, k_kind="layer", k_eps=0.25, k_weight=k_weight, k_bias=k_bias,
        k_rounding="output", k_width=4,
    )  # fmt: skip
    assert same_fields(made, named)
