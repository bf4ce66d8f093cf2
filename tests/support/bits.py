"""Bit comparisons that also prove that a kernel ran."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support import cuda_gradients, cuda_maps  # noqa: F401  They add to the model.
from tests.support.cuda_order import CudaArithmetic

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point():  # NaNs may differ in payload.
        tensor = tensor.float() if tensor.element_size() == 1 else tensor
        tensor = torch.where(tensor.isnan(), torch.nan, tensor)
    return tensor.view(_INTEGERS[tensor.element_size()])


def differs(got, due):
    alike = (got.shape, got.dtype) == (due.shape, due.dtype)
    return not (alike and torch.equal(_bits(got), _bits(due).to(got.device)))


def assert_same_bits(actual, expected):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected) > 0
    for got, due in zip(actual, expected):
        assert (got.shape, got.dtype) == (due.shape, due.dtype)
        wrong = _bits(got) != _bits(due).to(got.device)
        assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} elements differ"


def as_on_gpu():
    """PyTorch with CUDA's arithmetic: the real thing, or without a GPU the model of it."""
    return contextlib.nullcontext() if torch.cuda.is_available() else CudaArithmetic()


def on_kernel(function):
    with backend("triton"), counting() as tally:
        result = function()
    assert tally.fused > 0
    return result


def on_reference(function):
    with backend("torch"), as_on_gpu():
        return function()


def assert_agree(function, eager=None):
    """The kernel has the reference's bits, and both have those of the `eager` expression."""
    expected = on_reference(function)
    assert_same_bits(on_kernel(function), expected)
    if eager:
        with as_on_gpu():
            assert_same_bits(expected, eager())


def same_fields(made, named):
    """Whether a plain tuple holds a call's very tensors and equal options, in its order."""
    pairs = zip(made, named, strict=True)
    return all(a is b if isinstance(a, torch.Tensor) else a == b for a, b in pairs)
