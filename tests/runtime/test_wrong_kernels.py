"""Kernels with a fault put in on purpose are caught, reported and replaced by PyTorch."""

import functools
import importlib.util
import inspect
import sys

import pytest
import torch

from ditfuse.ops.activation import swiglu
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.layout import tril
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate
from ditfuse.ops.row.plain_norms import layer_norm
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_same_bits, on_reference
from tests.support.tensors import maker

pytestmark = pytest.mark.usefixtures("auto_has_kernels")


def gradient(function, x):
    results = function(x := x.detach().requires_grad_())
    return torch.autograd.grad(results, x, [y.detach() for y in results])


# Each fault: the template, the file with the fault, the right text, the wrong text, and a call.
FAULTS = {
    "a gate's product fused into the sum": (
        "row",
        "row",
        "y = add(y, applied(branch, factor, GATE, MULTIPLY=True))",
        "y = tl.fma(branch.to(tl.float32), factor, y.to(tl.float32))",
        lambda x, wide: gated_residual(x, x.flip(1), wide),
    ),
    "a rotation's product fused into the sum": (
        "head",
        "head",
        "add(multiply(x, cos), multiply(partner, sin))",
        "fma(x, cos, multiply(partner, sin))",
        lambda x, wide: apply_rope(x.unflatten(2, (4, 64)), Rope(*wide.view(4, 1, 64)[:2])),
    ),
    "a norm's bias not fused with its weight": (
        "row",
        "stages.normalise",
        "y = fma(weight, y, bias)",
        "y = add(multiply(y, weight), bias)",
        lambda x, wide: layer_norm(x.float(), wide, wide.flip(0)),
    ),
    "a tile wider than its norm": (
        "head",
        "stages.normalise",
        "return trimmed(x, NORM.columns)",
        "return x",
        lambda x, wide: qk_norm_rope(
            x.view(1, -1, 4, 128), x.view(1, -1, 4, 128)[:, :, :2], k_norm=Norm("layer", width=256)
        ),
    ),
    "another order in the whole kernel alone": (
        "row",
        "row",
        "mean, scale = statistics(x, numbers, NORM)",
        "pairs = tl.trans(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 0, 2, 1)\n"
        "    mean, scale = statistics(tl.reshape(pairs, x.shape).to(tl.float32), numbers, NORM)",
        lambda x, wide: modulate(x, None, norm=Norm("layer")),
    ),
    "ties that round away from zero": (
        "row",
        "row",
        "store(out, tile, y)",
        "store(out, tile, (y.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True))",
        lambda x, wide: modulate(x.float()[:, :1, :67], wide[:67], wide[:67], out_dtype=x.dtype),
    ),
    "an activation that is not rounded": (
        "activation",
        "activation",
        "ERF).to(out[0].dtype.element_ty)",
        "ERF)",
        lambda x, wide: swiglu(x),
    ),
    "a norm's gradient that is not rounded before the stream's is added": (
        "row_backward",
        "row_backward",
        "gradient = gradient.to(dx_out[0].dtype.element_ty)",
        "pass",
        lambda x, wide: gradient(lambda x: residual_modulate(x, x, 0.5, 0.5, norm=Norm("rms")), x),
    ),
    "a rotation's two terms that are not rounded": (
        "head_backward",
        "head_backward",
        'tl.float32 if ROPE.rounding == "addcmul" else DTYPE',
        "tl.float32",
        lambda x, wide: gradient(
            lambda x: [apply_rope(x.unflatten(2, (4, 64)), Rope(*wide.view(4, 1, 64)[:2]))], x
        ),
    ),
    "a contraction that is missing in SiLU's derivative": (
        "activation",
        "stages.activations",
        "fma(z, 1.0 - s, 1.0)",
        "(z * (1.0 - s) + 1.0)",
        lambda x, wide: gradient(lambda x: [swiglu(x)], x.float()),
    ),
    "a diagonal that is one off": (
        "layout",
        "layout",
        "bounds[0] + 1",
        "bounds[0]",
        lambda x, wide: tril(x),
    ),
}


def load(folder, monkeypatch, name, right="", wrong=""):
    """Puts a changed copy of a kernel's file in its place."""
    module = importlib.import_module(f"ditfuse.kernels.{name}")
    source, path = inspect.getsource(module), folder / f"{name}.py"
    assert right in source
    path.write_text(source.replace(right, wrong) if right else source)
    spec = importlib.util.spec_from_file_location(module.__name__, path)
    monkeypatch.setitem(sys.modules, module.__name__, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[module.__name__])


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_caught_reported_and_replaced(device, tmp_path, monkeypatch, fault):
    template, file, right, wrong, function = FAULTS[fault]
    importlib.import_module(f"ditfuse.kernels.{template}")
    load(tmp_path, monkeypatch, file, right, wrong)
    if file != template:
        load(tmp_path, monkeypatch, template)
    if device == "cpu":
        monkeypatch.setattr("ditfuse.runtime.trial.ELEMENTS", 2**15)
    make = maker(device, torch.bfloat16)
    call = functools.partial(function, make(1, 10, 256), make(256, dtype=torch.float32))
    with as_on_gpu(), counting() as tally:
        assert_same_bits(call(), on_reference(call))
    assert any("the compiled kernel differs" in reason for reason in tally.reasons)


def test_a_contraction_in_a_norms_derivative_is_caught_in_fp32(device, tmp_path, monkeypatch):
    right, wrong = "fma(factor * NORM.width, dy,", "add(factor * NORM.width * dy,"
    importlib.import_module("ditfuse.kernels.row_backward")
    load(tmp_path, monkeypatch, "stages.normalise", right, wrong)
    load(tmp_path, monkeypatch, "row_backward")
    call = functools.partial(
        gradient, lambda x: [layer_norm(x)], maker(device, torch.bfloat16)(9, 256)
    )
    with as_on_gpu(), counting() as tally:
        assert_same_bits(call(), on_reference(call))
    assert any("gradient of a layer norm of width 256 differs" in own for own in tally.reasons)
