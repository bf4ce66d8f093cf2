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
from ditfuse.ops.row.modulate import gated_residual, modulate
from ditfuse.ops.row.plain_norms import layer_norm
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_same_bits, on_reference
from tests.support.tensors import maker

pytestmark = pytest.mark.usefixtures("auto_has_kernels")

# Each fault: the template, the file with the fault, the right text, the wrong text, and a call.
FAULTS = {
    "a gate's product fused into the sum": (
        "row",
        "row",
        "y = add(y, _apply(branch, factor, GATE, MULTIPLY=True))",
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
        "x = trimmed(x, NORM.columns)",
        "pass",
        lambda x, wide: qk_norm_rope(
            x.view(1, -1, 4, 128), x.view(1, -1, 4, 128)[:, :, :2], k_norm=Norm("layer", width=256)
        ),
    ),
    "another order in the whole kernel alone": (
        "row",
        "row",
        "mean, scale = statistics(x.to(tl.float32), numbers, NORM)",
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
        "ERF).to(x.dtype)",
        "ERF)",
        lambda x, wide: swiglu(x),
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
