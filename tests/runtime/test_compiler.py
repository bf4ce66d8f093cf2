"""Launches on a real GPU."""

import pytest
import torch

from ditfuse.ops.layout import tril
from ditfuse.ops.norm import Norm
from ditfuse.ops.row.modulate import modulate
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support.bits import assert_agree, assert_same_bits, on_kernel, on_reference
from tests.support.every_op import EVERY_OP, first
from tests.support.tensors import maker

pytestmark = pytest.mark.gpu
make = maker("cuda", torch.bfloat16)


@pytest.fixture(params=EVERY_OP)
def op(request):
    return EVERY_OP[request.param]


def test_a_new_length_or_batch_compiles_nothing(op):
    from ditfuse.runtime.compiler import loaded_kernel

    x, w = make(3, 1050, 256), make(256)
    op(x[:1, :1000].contiguous(), w)
    compiled = loaded_kernel.cache_info().misses
    with counting() as tally:
        for tokens in range(1000, 1051):
            op(x[: 1 + tokens % 3, :tokens].contiguous(), w)
    assert (tally.fused, loaded_kernel.cache_info().misses) == (51, compiled)


def test_graph_replay_after_other_captures(op):
    w, captured = make(256), []
    for x in (make(2, 64, 256), make(2, 128, 256)):
        op(x, w)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), counting() as tally:
            captured.append((graph, x, op(x, w)))
        assert tally.fused == 1
    litter = [make(64, 256) for _ in range(8)]
    graph, x, result = captured[0]
    x.copy_(torch.stack(litter[:2]))
    graph.replay()
    assert_same_bits(result, on_reference(lambda: op(x, w)))


def test_a_first_call_during_capture_leaves_the_norm_to_pytorch():
    x, graph = make(8, 648), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), counting() as captured:
        result = modulate(x, x, norm=Norm("layer"))
    graph.replay()
    with counting() as later:
        assert_same_bits(modulate(x, x, norm=Norm("layer")), result)
    assert ["CUDA graph" in reason for reason in captured.reasons] == [True]
    assert (later.fused, later.reasons) == (1, {})


def test_a_warm_call_never_waits_for_the_device(op):
    x, w = make(2, 16, 256), make(256)
    op(x, w)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with counting() as tally:
            op(x, w)
        on_reference(lambda: op(x, w))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tally.fused == 1


def test_side_stream(op):
    x, w, stream = make(2, 16, 256), make(256), torch.cuda.Stream()
    expected, late = on_kernel(lambda: op(x, w)), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A launch on another stream would run first, and read zeros.
        result = on_kernel(lambda: op(late.copy_(x), w))
    stream.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(op):
    x, w = make(2, 16, 256).to("cuda:1"), make(256).to("cuda:1")
    assert_agree(lambda: op(x, w))
    assert torch.cuda.current_device() == 0


def test_more_rows_than_a_grid_axis_holds(op):
    for shape in ((1, 524_281, 16), (65_536, 3, 16)):
        x, w = make(*shape), make(16)
        assert_agree(lambda x=x, w=w: op(x, w))


def test_a_slice_of_a_projection_that_spans_more_than_32_bits(op):
    x = torch.empty(1, 115_200, 21_504, dtype=torch.bfloat16, device="cuda")[
        ..., 3072:6144
    ].normal_()
    w = make(3072)
    assert_agree(lambda: op(x, w))


@pytest.mark.parametrize("name", ["modulate", "qk_norm_rope", "gelu", "tril", "strided_copy"])
def test_more_than_2_to_the_31_elements(name):
    op, w = EVERY_OP[name], make(256)
    x = torch.empty(1025, 8192, 256, dtype=torch.bfloat16, device="cuda").normal_()
    result = first(on_kernel(lambda: op(x, w)))
    for part in (slice(1), slice(511, 513), slice(-2, None)):
        assert_same_bits(result[part], first(on_reference(lambda part=part: op(x[part], w))))


@pytest.mark.parametrize("shape", [(2**31 + 5,), (2**31 + 5, 1)], ids=["columns", "rows"])
def test_one_axis_longer_than_2_to_the_31(shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    with backend("triton"):
        result = tril(x) if x.dim() == 2 else modulate(x, None, -0.0)
    assert torch.equal(result, x)
