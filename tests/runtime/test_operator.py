"""What holds for every op, whatever surrounds the call."""

import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ditfuse.ops.activation import GELU, gelu
from ditfuse.ops.layout import tril
from ditfuse.ops.row.modulate import gated_residual, modulate
from ditfuse.runtime.choice import backend
from ditfuse.runtime.operator import MOST_KEYS
from ditfuse.runtime.step import counting
from tests.support.bits import assert_agree, assert_same_bits, on_kernel, on_reference
from tests.support.every_op import EVERY_OP, first
from tests.support.tensors import maker


@pytest.fixture(params=EVERY_OP)
def op(request):
    return EVERY_OP[request.param]


@pytest.fixture
def make(device):
    return maker(device, torch.bfloat16)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args, result := function(*args, **(kwargs or {}))))
        return result


def test_compiles_once_and_whole_with_dynamic_shapes(op, make, device):
    def twice(x, w, out):
        op(x, w, out)
        return op(x, w)

    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled, w = torch.compile(twice, fullgraph=True, dynamic=True, backend=compiler), make(32)
    for x, stance in ((make(3, 5, 32), "default"), (make(4, 9, 32), "fail_on_recompile")):
        expected = on_kernel(lambda x=x: op(x, w))
        out = torch.zeros_like(first(expected))
        with torch.compiler.set_stance(stance), backend("triton"), counting() as tally:
            assert_same_bits((compiled(x, w, out), out), (expected, first(expected)))
        assert tally.fused or op is EVERY_OP["strided_copy"]  # That one is left to the compiler.


def test_exports(op, make):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return op(x, w)

    x, w = make(2, 5, 32), make(32)
    tokens = {1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Model(), (x, w), dynamic_shapes=(tokens, None)).module()
    x = make(2, 7, 32)
    with backend("triton"):
        assert_same_bits(exported(x, w), op(x, w))


def test_opcheck_with_a_transposed_input(op, device):
    x, w = torch.randn(32, 5, 2, device=device).permute(2, 1, 0), torch.randn(32, device=device)
    with Watch() as watch:
        op(x, w)
    ((registered, arguments),) = [(f, a) for f, a, _ in watch.calls if f.namespace == "ditfuse"]
    arguments = [
        a.detach().requires_grad_() if isinstance(a, torch.Tensor) else a for a in arguments
    ]
    with backend("triton"):
        assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}


def test_gradients(op, device):
    x, w = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in ((1, 2, 8), 8)
    )
    assert torch.autograd.gradcheck(op, (x, w), check_forward_ad=True)


def test_gradients_through_out_and_through_the_registered_op(op, device):
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 32), 32))

    def gradients(result):
        return torch.autograd.grad(first(result).square().sum(), (x, w), materialize_grads=True)

    expected = gradients(op(x, w))
    assert expected[0].any()
    assert_same_bits(gradients(op(x, w, torch.empty_like(first(op(x, w))))), expected)
    with Watch():
        traced = op(x, w)
        assert_same_bits(gradients(traced), expected)


def test_gradients_in_place(device):
    x, scale = (torch.randn(2, 8, device=device, requires_grad=True) for _ in range(2))
    y = x.clone()
    assert_same_bits(
        torch.autograd.grad(modulate(y, scale, out=y).sum(), (x, scale)), (1 + scale, x)
    )


def test_autograd_notices_a_kernels_write(make):
    x, w = make(2, 8), make(8).requires_grad_()
    y = (x * w).sum()
    on_kernel(lambda: gelu(x, out=x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("run", [on_kernel, on_reference])
def test_autocast_changes_nothing(op, make, device, run):
    x, w = make(2, 3, 32), make(32)
    with torch.autocast(device, torch.float16):
        actual = run(lambda: op(x, w))
    assert_same_bits(actual, run(lambda: op(x, w)))


def test_inference_mode(op, make):
    x, w = make(2, 3, 32), make(32)
    expected = first(on_kernel(lambda: op(x, w)))
    with torch.inference_mode():
        x, out = x.clone(), torch.zeros_like(expected)
        on_kernel(lambda: op(x, w, out))
    assert_same_bits((out, first(on_kernel(lambda: op(x, w)))), (expected, expected))


def test_from_several_threads(make):
    x, w = make(2, 3, 32), make(32)
    calls = [lambda op=op: op(x, w) for op in EVERY_OP.values()] * 2
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(on_kernel, calls)), [on_reference(call) for call in calls])


@pytest.mark.parametrize("shape", [(0, 3, 32), (2, 0, 32)])
def test_no_rows(op, make, shape):
    assert_agree(lambda: op(make(*shape), make(32)))


def test_offsets_beyond_32_bits(op, device):
    size = 2**31 + 64
    if device == "cpu":  # Pages that are never touched take no memory.
        memory = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    else:
        memory = torch.empty(size, dtype=torch.float16, device=device)
    x, w = memory.as_strided((1, 3, 8), (0, 2**30, 1)).normal_(), memory[8:16].normal_()
    expected = on_reference(lambda: op(x.contiguous(), w))
    assert_same_bits(on_kernel(lambda: op(x, w)), expected)
    shape = first(expected).shape
    strides = [
        2**30 if size == 3 else stride for size, stride in zip(shape, first(expected).stride())
    ]
    out = memory.as_strided(shape, strides, 16)
    on_kernel(lambda: op(x.contiguous(), w, out))
    assert_same_bits(out, first(expected))


def test_a_nan_with_every_bit_set_stays_nan(op, device):
    x = torch.full((1, 2, 8), -1, dtype=torch.int32, device=device).view(torch.float32)
    assert_agree(lambda: op(x, x[0, 0]))
    assert (
        on_kernel(lambda: modulate(torch.ones(8, device=device).bfloat16(), x[0, 0])).isnan().all()
    )


@pytest.mark.parametrize("mode", ["triton", "torch"])
def test_a_bad_out_raises_before_anything_is_written(op, make, mode):
    memory, w = make(1000), make(32)
    x, before = memory[:192].view(2, 3, 32), memory.clone()
    like = first(op(x, w))
    with backend(mode):
        op(
            x, w, make(1000)[8 : 8 + like.numel()].view(like.shape)
        )  # The same signature, but apart.
        for out, error, message in (
            (like[:1], ValueError, "shape"),
            (like.float(), TypeError, r"out.* has dtype torch.float32; expected torch.bfloat16"),
            (like.to("meta"), ValueError, r"out.* is on meta; expected"),
            (like[:1].expand(like.shape), ValueError, "expanded"),
            (memory[8 : 8 + like.numel()].view(like.shape), ValueError, "overlaps"),
        ):
            with pytest.raises(error, match=message):
                op(x, w, out)
    assert_same_bits(memory, before)


def test_an_operand_on_another_device(make):
    with pytest.raises(ValueError, match=r"gate is on meta; expected .*, like x"):
        gated_residual(make(2, 8), make(2, 8), make(8).to("meta"))


def test_the_reference_needs_no_float64_and_no_values(op):
    """Meta tensors stand in for MPS and NPU ones: any device but CUDA takes the same path."""
    made = []

    class Dtypes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            made.extend(tree_leaves(result := function(*args, **(kwargs or {}))))
            return result

    with Dtypes(), counting() as tally:
        result = first(op(torch.empty(2, 3, 32, device="meta"), torch.empty(32, device="meta")))
    assert result.is_meta and ["meta" in reason for reason in tally.reasons] == [True]
    assert {t.dtype for t in made if isinstance(t, torch.Tensor)} == {torch.float32}


def test_tensors_without_plain_memory_take_the_reference(device):
    z = torch.randn(4, 8, dtype=torch.complex64, device=device)
    assert_same_bits(
        torch.vmap(gelu)(z.real.contiguous()), torch.nn.functional.gelu(z.real.contiguous())
    )
    with backend("triton"):
        tril(z), gelu(z.imag)
        functional = functools.partial(torch.func.functionalize(gelu), z.imag.clone())
        for call in (lambda: tril(z.conj()), lambda: gelu(z.conj().imag), functional):
            with pytest.raises(RuntimeError, match="not a plain tensor"):
                call()
    assert_same_bits(tril(z.conj()), z.conj().tril())


def test_the_cache_stays_bounded_over_1000_shapes(make):
    x = make(1000, 8)
    for rows in range(1000):
        gelu(x[:rows])
    assert 0 < len(GELU.routes) <= MOST_KEYS


@pytest.mark.parametrize("mode", ["triton", "torch", "a dispatch mode"])
def test_every_path_refuses_an_out_that_overlaps_or_is_for_inference(op, make, mode):
    memory, w = make(1000), make(32)
    x, before = memory[:192].view(2, 3, 32), memory.clone()
    like = first(op(x, w))
    with torch.inference_mode():
        for_inference = torch.zeros_like(like)
        on_kernel(lambda: op(x, w, torch.zeros_like(like)))
    with Watch() if mode == "a dispatch mode" else backend(mode):
        with pytest.raises(ValueError, match="overlaps"):
            op(x, w, memory[8 : 8 + like.numel()].view(like.shape))
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            op(x, w, for_inference)
    assert_same_bits((memory, for_inference), (before, torch.zeros_like(like)))


def test_an_input_that_is_not_plain_is_checked_for_overlap_too(device):
    z = torch.ones(5, 4, dtype=torch.complex64, device=device)
    with pytest.raises(ValueError, match="out overlaps input"):
        tril(z[:4].conj(), out=z[1:])


@pytest.mark.usefixtures("auto_has_kernels")
def test_a_pytorch_without_its_private_guards(op, make, monkeypatch):
    for name in ("TensorGuards", "_empty_strided_cuda"):
        monkeypatch.delattr(torch._C._dynamo.guards, name)
    x, w = make(2, 3, 64), make(32)
    for view in (x[..., :32], x[..., :32].contiguous(), x[..., :32].half(), x[..., ::2]):
        assert_agree(lambda view=view: op(view, w.to(view.dtype)))
