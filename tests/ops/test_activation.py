import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.activation import GELU, SWIGLU, ActivationCall, geglu, gelu, glu, swiglu
from ditfuse.runtime.choice import backend
from tests.support import tensors
from tests.support.bits import assert_agree, assert_same_bits, on_kernel, on_reference
from tests.support.tensors import assert_fills_exactly, laid_out, maker, values

GATED = {
    "silu": (swiglu, F.silu),
    "sigmoid": (glu, torch.sigmoid),
    "erf": (geglu, F.gelu),
    "tanh": (
        functools.partial(geglu, approximate="tanh"),
        functools.partial(F.gelu, approximate="tanh"),
    ),
}


def every_value(dtype, device):
    """All 65,536 of a 16-bit type; for fp32, that many spread over its whole range."""
    patterns = torch.arange(-(2**15), 2**15, device=device).view(64, 1024)
    if dtype == torch.float32:
        return (patterns * 2**16 + torch.randint_like(patterns, 2**16)).int().view(dtype)
    return patterns.short().view(dtype)


@pytest.mark.parametrize("function", GATED)
def test_gated_on_every_value(device, dtype, function):
    (op, eager), gate = GATED[function], every_value(dtype, device)
    up = maker(device, dtype)(*gate.shape)
    assert_agree(lambda: op(gate, up), lambda: eager(gate) * up)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.usefixtures("release")
def test_gelu_on_every_value(device, dtype, approximate):
    x = every_value(dtype, device)
    assert_agree(
        lambda: gelu(x, approximate=approximate), lambda: F.gelu(x, approximate=approximate)
    )


@pytest.mark.parametrize("function", GATED)
@pytest.mark.usefixtures("release")
def test_the_formulas_are_the_true_functions(device, function):
    """The model of CUDA's arithmetic shares the kernel's coefficients, so float64 checks them."""
    (op, eager), x = GATED[function], torch.linspace(-12, 12, 8192, device=device)
    error = on_kernel(lambda: op(x, torch.ones_like(x))) - eager(x.double())
    assert (error.abs() <= 2e-7 * (1 if op is glu else x.abs())).all()  # The largest result.


@pytest.mark.parametrize("function", GATED)
def test_packed_halves(device, dtype, function):
    (op, eager), packed = GATED[function], maker(device, dtype)(2, 3, 144)
    assert_agree(lambda: op(packed), lambda: eager(packed[..., :72]) * packed[..., 72:])


@pytest.mark.parametrize("up_first", [False, True])
@pytest.mark.parametrize(("lead", "width"), [(0, 72), (5, 72), (1032, 1032), (80, 72)])
@pytest.mark.each_triton
def test_either_order_of_halves_after_other_columns(device, up_first, lead, width):
    make = maker(device, torch.bfloat16)
    both, before = make(2, 3, 8 + 2 * width)[..., 8:], make(2, 3, lead) if lead else None
    call = ActivationCall(both, None, "silu", True, up_first, before)

    def eager():
        gate, up = both.chunk(2, -1)[:: -1 if up_first else 1]
        return [torch.cat([*[before] * bool(lead), F.silu(gate) * up], -1)]

    assert_agree(lambda: SWIGLU(call, (None,)), eager)


def test_in_place_over_one_half(device):
    packed = maker(device, torch.bfloat16)(5, 256)
    expected = on_reference(lambda: swiglu(packed)), packed[:, 128:].clone()
    on_kernel(lambda: swiglu(packed, out=packed[:, :128]))
    assert_same_bits(packed.chunk(2, -1), expected)


@given(
    st.lists(st.sampled_from([1, 2, 3, 33]), max_size=3).map(lambda sizes: sorted(sizes)[:2]),
    st.sampled_from([1, 5, 64, 1030]),
    st.sampled_from(list(GATED)),
    tensors.DTYPES,
    tensors.VALUES,
    st.tuples(*[tensors.LAYOUTS] * 3),
)
@pytest.mark.each_triton
def test_any_shape_and_layout(device, rows, width, function, dtype, kind, layouts):
    shape = (*(min(size, 4096 // width) for size in rows), width)
    gate, up = (laid_out(values(shape, dtype, device, kind), layout) for layout in layouts[:2])
    assert_fills_exactly(lambda out: GATED[function][0](gate, up, out=out), layouts[2])


def test_no_axes(device):
    assert_agree(lambda: gelu(torch.tensor(0.5, device=device)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: swiglu(x[:, :7]), ValueError, "gate has width 7; expected an even width"),
        (lambda x: geglu(x, x[:, :4]), ValueError, r"up has shape \[2, 4\]; .* \[2, 8\]"),
        (
            lambda x: swiglu(x, x.half()),
            TypeError,
            "up has dtype torch.float16; expected torch.float32",
        ),
        (lambda x: gelu(x.int()), TypeError, "x has dtype torch.int32"),
        (lambda x: gelu(x, approximate="fast"), ValueError, "approximate is 'fast'"),
        (
            lambda x: GELU(ActivationCall(x, None, "relu"), (None,)),
            ValueError,
            "function is 'relu'",
        ),
        (
            lambda x: GELU(ActivationCall(x, None, "silu", before=x[:1]), (None,)),
            ValueError,
            r"before is torch.float32 \[1, 8\]; expected torch.float32 rows like gate's",
        ),
        (lambda x: swiglu(x, out=x[:, 2:6]), ValueError, "out overlaps gate"),
    ],
)
@pytest.mark.parametrize("mode", ["triton", "torch"])
def test_bad_input(device, mode, call, error, message):
    with backend(mode), pytest.raises(error, match=message):
        call(torch.ones(2, 8, device=device))


def test_out_between_the_inputs_columns(device):
    memory = torch.randn(1, 65536, 16, device=device)
    x, out = memory[:, ::2, :8], memory[:, :32768, 8:]
    assert gelu(x, out=out) is out
    assert_same_bits(out, gelu(x))
