"""Awkward tensors: odd layouts, special values, and outputs with guards around them."""

import math

import torch
from hypothesis import strategies as st

from tests.support.bits import assert_same_bits, on_kernel, on_reference

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
VALUES = st.sampled_from(["normal", "special", "constant rows", "outlier channels"])
LAYOUTS = st.sampled_from(["dense", "padded", "offset", "permuted", "stepped"])
ROW_LAYOUTS = st.sampled_from(["dense", "padded", "permuted rows"])
"""Layouts for which PyTorch's norms add in their usual order."""
SEEDS = st.integers(0, 2**31)


def maker(device, dtype):
    """`make(*shape)` gives normal noise."""
    return lambda *shape, dtype=dtype: torch.randn(shape).to(device, dtype)


def values(shape, dtype, device, kind="normal"):
    x = torch.randn(shape, dtype=torch.complex64 if dtype.is_complex else torch.float32)
    if not (dtype.is_floating_point or dtype.is_complex):
        x = x > 0 if dtype == torch.bool else (x * 40).long()
    elif kind == "special":
        specials = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0, 1e-40, 6e4, -3e38])
        chosen = torch.randint(max(3 * math.prod(shape[-1:]), 16), shape)
        x = torch.where(chosen < 8, specials[chosen % 8], x)
    elif kind == "constant rows":
        x = (x[..., :1] * 10).round().expand(shape)
    elif kind == "outlier channels":
        x[..., ::37] *= 1000
    return x.to(device, dtype).contiguous()


def _view(shape, dtype, device, layout):
    """A view with this layout, and the zeroed bytes that it lies within."""
    order = list(range(len(shape)))
    if layout == "permuted":
        order.reverse()
    elif layout == "permuted rows":
        order = [*reversed(order[:-1]), *order[-1:]]
    strides, span = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in reversed(order):
        strides[axis] = span
        span = span * max(shape[axis], 1) + 16 * (layout == "padded")
    start = 64 + (layout == "offset")
    memory = torch.zeros((start + span + 64) * dtype.itemsize, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(shape, strides, start), memory


def real_strides(tensor):
    """The stride of an axis of size 1 means nothing."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def laid_out(tensor, layout):
    return _view(tensor.shape, tensor.dtype, tensor.device, layout)[0].copy_(tensor)


def assert_fills_exactly(function, layout):
    """`function(out)` writes the reference's bits to every element of `out`, and nothing else."""
    expected = on_reference(lambda: function(None))
    single = isinstance(expected, torch.Tensor)
    guarded = [
        _view(t.shape, t.dtype, t.device, layout) for t in ([expected] if single else expected)
    ]
    for out, memory in guarded:
        memory.fill_(0x5A)
        out.fill_(math.nan if out.is_floating_point() else 1)
    outs = [out for out, _ in guarded]
    on_kernel(lambda: function(outs[0] if single else outs))
    assert_same_bits(outs, expected)
    for out, memory in guarded:
        out.copy_(memory[: out.element_size()].view(out.dtype)[0].clone())
        assert out.dtype == torch.bool or (memory == 0x5A).all(), "wrote outside out"
