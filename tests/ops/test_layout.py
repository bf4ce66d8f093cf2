import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ditfuse.ops.layout import heads_to_tokens, slice_scatter, strided_copy, tokens_to_heads, tril
from ditfuse.runtime.choice import backend
from tests.support import tensors
from tests.support.bits import assert_agree, assert_same_bits, on_kernel, on_reference
from tests.support.tensors import assert_fills_exactly, laid_out, maker, values

EVERY_DTYPE = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(
        torch.bfloat16,
        torch.float16,
        torch.float32,
        torch.float64,
        torch.complex64,
        torch.complex128,
    ),
]
SHAPES = st.tuples(st.lists(st.integers(0, 4), max_size=4), st.sampled_from([1, 3, 16, 70])).map(
    lambda drawn: (*drawn[0], drawn[1])
)
BOUNDS = st.none() | st.integers(-8, 8) | st.sampled_from([-(2**62), 16, 64, 2**62])
more = settings(max_examples=settings().max_examples * 2)


def test_heads_from_a_column_slice_and_back(device, dtype):
    k = maker(device, dtype)(2, 5, 3 * 4 * 72).chunk(3, -1)[1]
    by_head = k.unflatten(-1, (4, 72)).transpose(1, 2)
    assert_agree(lambda: tokens_to_heads(k, 4), lambda: by_head)
    assert on_kernel(lambda: tokens_to_heads(k, 4)).is_contiguous()
    assert_agree(lambda: heads_to_tokens(by_head.contiguous()), lambda: k)
    assert_fills_exactly(lambda out: tokens_to_heads(k, 4, out=out), "padded")
    assert_fills_exactly(lambda out: heads_to_tokens(by_head, out=out), "stepped")


@given(SHAPES, st.sampled_from(EVERY_DTYPE), st.booleans(), tensors.LAYOUTS, tensors.LAYOUTS)
def test_strided_copy(device, shape, dtype, broadcast, layout, out_layout):
    src = laid_out(values(shape[-1:] if broadcast else shape, dtype, device), layout)
    assert_fills_exactly(
        lambda out: src.expand(shape) if out is None else strided_copy(src, out), out_layout
    )


def test_a_copy_keeps_nan_payloads(device):
    bits = torch.tensor([0x7FFF, -1, 0x7F81, -0x8000], dtype=torch.int16, device=device)
    out = on_kernel(
        lambda: strided_copy(bits.view(torch.bfloat16), torch.empty_like(bits).bfloat16())
    )
    assert out.view(torch.int16).tolist() == bits.tolist()


@more
@given(
    st.data(),
    SHAPES,
    st.sampled_from(EVERY_DTYPE),
    BOUNDS,
    BOUNDS,
    st.sampled_from([1, 1, 2, 3, 2**40]),
)
@pytest.mark.each_triton
def test_slice_scatter_matches_torch(device, data, shape, dtype, start, end, step):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = laid_out(values(shape, dtype, device), data.draw(tensors.LAYOUTS))
    src_shape = torch.ops.aten.slice(x, dim, start, end, step).shape
    src = laid_out(values(src_shape, dtype, device), data.draw(tensors.LAYOUTS))
    assert_fills_exactly(
        lambda out: (torch.slice_scatter if out is None else slice_scatter)(
            x, src, dim, start, end, step, **({} if out is None else {"out": out})
        ),
        data.draw(tensors.LAYOUTS),
    )


@more
@given(
    SHAPES,
    st.integers(0, 20),
    st.sampled_from(EVERY_DTYPE),
    BOUNDS,
    tensors.LAYOUTS,
    tensors.LAYOUTS,
)
@pytest.mark.each_triton
def test_tril_matches_torch(device, shape, height, dtype, diagonal, layout, out_layout):
    x = laid_out(values((*shape[:-1][:3], height, shape[-1]), dtype, device, "special"), layout)
    diagonal = diagonal or 0
    assert_fills_exactly(
        lambda out: x.tril(diagonal) if out is None else tril(x, diagonal, out=out), out_layout
    )


@pytest.mark.parametrize("any_dtype", EVERY_DTYPE, ids=str)
def test_every_dtype_across_several_tiles(device, any_dtype):
    x, src = values((3, 2200), any_dtype, device), values((3, 1040), any_dtype, device)
    assert_agree(lambda: tril(x, 1023), lambda: x.tril(1023))
    assert_agree(
        lambda: slice_scatter(x, src, 1, 16, 1056), lambda: x.slice_scatter(src, 1, 16, 1056)
    )


def test_transposed_input_and_a_source_of_another_dtype(device):
    x, src = torch.zeros(2, 3, device=device).T, torch.tensor([[1], [2], [3]], device=device)
    assert on_kernel(lambda: slice_scatter(x, src, 1, 0, 1)).tolist() == [[1, 0], [2, 0], [3, 0]]


def test_in_place(device):
    x, src = maker(device, torch.float16)(2, 20, 20)
    expected = x.slice_scatter(src[:10], 0, 0, 20, 2).tril(3)
    on_kernel(lambda: tril(slice_scatter(x, src[:10], 0, 0, 20, 2, out=x), 3, out=x))
    assert_same_bits(x, expected)


@pytest.mark.cpu_only("watches the interpreter's memory accesses")
@pytest.mark.parametrize("op", ["tril", "slice_scatter"])
def test_reads_only_what_it_keeps_and_writes_once(monkeypatch, op):
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    def watch(method, mask_at):
        real, log = getattr(Builder, method), []

        def spy(builder, pointers, *rest):
            log.extend(
                pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)].tolist()
            )
            return real(builder, pointers, *rest)

        monkeypatch.setattr(Builder, method, spy)
        return log

    read, written = watch("create_masked_load", 0), watch("create_masked_store", 1)
    x, src = torch.arange(9 * 600).view(9, -1), torch.arange(9 * 197).view(9, -1)
    for tensor in (x, src):  # Each element holds its address, so the output lists what was needed.
        tensor.mul_(8).add_(tensor.data_ptr())
    out = on_kernel(lambda: tril(x, 250) if op == "tril" else slice_scatter(x, src, 1, 5, 595, 3))
    assert sorted(read) == sorted(out[out != 0].tolist())
    assert sorted(written) == list(range(out.data_ptr(), out.data_ptr() + 8 * out.numel(), 8))


@pytest.mark.parametrize(
    "call",
    [
        lambda op, x: op.slice_scatter(x, x.new_ones(3, 2), 0, 0, 2),
        lambda op, x: op.slice_scatter(x, x[0], 0, 0, 1),
        lambda op, x: op.slice_scatter(x, x, 2),
        lambda op, x: op.slice_scatter(x, x, -3),
        lambda op, x: op.slice_scatter(x, x, 0, step=0),
        lambda op, x: op.slice_scatter(x, x, 0, step=-1),
        lambda op, x: op.slice_scatter(x, x, 0, 0.5),
        lambda op, x: op.slice_scatter(x[0, 0], x[0, 0]),
        lambda op, x: op.tril(x[0]),
        lambda op, x: op.tril(x, 0.5),
    ],
)
@pytest.mark.parametrize("mode", ["triton", "torch"])
def test_errors_are_of_torchs_type(device, mode, call):
    from ditfuse.ops import layout

    x = torch.ones(4, 3, device=device)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as torchs:
        call(torch, x)
    with backend(mode), pytest.raises(torchs.type, match="expected"):
        call(layout, x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: tokens_to_heads(x, 3),
            ValueError,
            "heads is 3; expected a divisor of x's width 8",
        ),
        (lambda x: heads_to_tokens(x), ValueError, "expected 3 or more axes"),
        (lambda x: strided_copy(x, x.new_ones(8, 2)), ValueError, r"src has shape \[2, 8\]"),
        (lambda x: strided_copy(x, x.half()), TypeError, "out has dtype torch.float16"),
        (lambda x: slice_scatter(x, x[:1], 0, 1, out=x), ValueError, "out overlaps src"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 8, device=device))


@pytest.mark.parametrize("run", [on_kernel, on_reference])
def test_positions_that_are_tensors_and_then_change(device, run):
    x, src = torch.zeros(6, device=device), torch.ones(2, device=device)
    start, end, diagonal = torch.tensor(0), torch.tensor(2), torch.tensor(0)

    def results():
        return slice_scatter(x, src, np.int64(0), start, end).tolist(), tril(
            src.expand(2, 2), diagonal
        ).sum()

    assert run(results) == ([1, 1, 0, 0, 0, 0], 3)
    start.add_(3), end.add_(3), diagonal.add_(1)
    assert run(results) == ([0, 0, 0, 1, 1, 0], 4)


@pytest.mark.parametrize("rare", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16], ids=str)
def test_both_paths_take_dtypes_that_torchs_tril_lacks(device, rare):
    x = torch.arange(12.0).view(3, 4)
    on_device, expected = x.to(rare).to(device), x.tril().to(rare)
    assert_agree(lambda: tril(on_device), lambda: expected.to(device))
    assert_agree(lambda: slice_scatter(on_device, on_device[:1], 0, 2))


@pytest.mark.filterwarnings("ignore:.*quantized tensor")
@pytest.mark.usefixtures("auto_has_kernels")
def test_a_quantised_tensor_is_copied_with_its_scale(device):
    values = torch.arange(8.0, device=device)
    src, out = (torch.quantize_per_tensor(values, scale, 0, torch.qint8) for scale in (0.5, 2.0))
    assert strided_copy(src, out).dequantize().tolist() == values.tolist()
