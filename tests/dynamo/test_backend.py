import copy
import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ditfuse
from ditfuse.dynamo import lowering, opaque
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.others import OTHERS, Block
from tests.dynamo.rig import (
    HAS_GPU,
    assert_compiled_alike,
    checked,
    compiled,
    eager_graphs,
    ops_run,
    ours,
)
from tests.support.bits import assert_same_bits
from tests.support.tensors import maker


@pytest.fixture
def make(device):
    return maker(device, torch.bfloat16)


def normed(x):
    return F.layer_norm(x, x.shape[-1:]).softmax(-1).tanh()


@pytest.mark.parametrize("name", OTHERS)
def test_a_model_without_recipes_at_two_resolutions(name, device):
    sample = OTHERS[name].small()
    model = sample.model(torch.bfloat16, device)
    run = copy.deepcopy(model)
    run._repeated_blocks = [type(m).__name__ for m in run.modules() if "Block" in type(m).__name__]
    run.compile_repeated_blocks(backend="ditfuse")
    for grid in (sample.grid, (sample.grid[0], 4, 6))[: 2 if HAS_GPU or name == "sana" else 1]:
        inputs = dataclasses.replace(sample, grid=grid).inputs(model, torch.bfloat16, device, 2)
        assert ops_run(assert_compiled_alike(run, model, **inputs)) >= 2


def test_a_block_of_ones_own_compiles_once_for_all_sizes(device, make, calls):
    block = Block(128, 2).to(device, torch.bfloat16)
    run = torch.compile(block, backend="ditfuse", dynamic=True, fullgraph=True)
    for tokens in (16, 25):
        assert ops_run(assert_compiled_alike(run, block, make(2, tokens, 128), make(2, 128))) >= 4
    assert (calls["modulate"], calls["residual_modulate"]) == (3, 1)


def test_a_patched_model_keeps_its_ops(device, calls):
    sample = SAMPLES["flux2"].small()
    model = sample.model(torch.bfloat16, device)
    inputs, twin = sample.inputs(model, torch.bfloat16, device), ditfuse.patch(copy.deepcopy(model))
    assert ops_run(assert_compiled_alike(compiled(twin), model, **inputs)) >= 14
    assert (calls["qk_norm_rope"], calls["joint_norm_rope"]) == (1, 1)


def test_graph_breaks(make, calls):
    def function(x):
        y = normed(x)
        return normed(y * 2 if y.sum() > 0 else y)

    assert_compiled_alike(compiled(function), function, make(4, 64))
    assert ours(calls) == {"modulate": 2}


def test_autocast(device, make):
    block = Block(128, 2).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_compiled_alike(compiled(block), block, make(2, 8, 128).float(), make(2, 128).float())


@pytest.mark.usefixtures("inductor")
def test_the_check_leaves_no_trace_in_inputs_buffers_or_the_random_state(device, make):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.steps = nn.BatchNorm1d(64), nn.Parameter(torch.zeros(()))

        def forward(self, x, row):
            x.add_(torch.rand_like(x))
            self.steps.add_(1)
            return normed(self.norm(x)) * row

    outcomes, start = [], make(4, 64).float()
    for wrap in (lambda model: model, compiled):
        model, x = Stateful().to(device), start.clone()
        torch.manual_seed(1)
        with checked() as counts:
            results = [wrap(model)(x, x[1]) for _ in range(2)]
        outcomes.append([*results, x, *model.state_dict().values(), torch.rand(2, device=device)])
    assert_same_bits(*outcomes)
    assert eager_graphs(counts) == [] and ops_run(counts) == 2


@pytest.mark.usefixtures("inductor")
def test_compiled_code_calls_no_op_of_ours_through_the_dispatcher(make):
    run, x = compiled(normed), make(4, 64)
    assert_compiled_alike(run, normed, x)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with checked() as counts, torch.profiler.profile(activities=cpu) as profile:
        run(x)
    names = {event.name for event in profile.events()}
    assert ops_run(counts) == 1 and "aten::_softmax" in names
    assert [name for name in names if name.startswith("ditfuse")] == []


def test_a_graph_that_differs_runs_eagerly_with_one_warning_that_names_the_place(make, monkeypatch):
    def runner(function, *call, right=opaque._runner):
        run = right(function, *call)
        return (lambda *a: [2 * y for y in run(*a)]) if "softmax" in str(function) else run

    monkeypatch.setattr(opaque, "_runner", runner)
    monkeypatch.setattr(opaque, "runners", {})
    run, x = compiled(normed), make(4, 64)
    with checked() as counts, pytest.warns(RuntimeWarning) as caught:
        results = [run(x) for _ in range(3)]
    assert_same_bits(results, [normed(x)] * 3)
    (warning,) = (str(w.message) for w in caught if "ditfuse" in str(w.message))
    assert f"first at `softmax` ({__file__}:{normed.__code__.co_firstlineno + 1})" in warning
    assert (counts.fused, counts.fallback, len(eager_graphs(counts))) == (0, 3, 1)


@pytest.mark.parametrize("stage", ["compiled", "fails"])
def test_a_failure_of_ours_costs_only_speed(stage, make, monkeypatch):
    def fail(*arguments):
        raise ZeroDivisionError

    def failing_later(graph, inputs):
        return lowering.Lowered(fail, [])

    monkeypatch.setattr("ditfuse.dynamo.backend.device_obstacle", lambda *devices: None)
    monkeypatch.setattr(
        "ditfuse.dynamo.backend.lowered", fail if stage == "compiled" else failing_later
    )
    x = make(4, 64)
    with pytest.warns(RuntimeWarning, match=rf"{stage} \(ZeroDivisionError"):
        assert_same_bits(compiled(normed)(x), normed(x))


@pytest.mark.parametrize(
    "changed",
    [lambda: sdpa_kernel(SDPBackend.MATH), lambda: torch.backends.cudnn.flags(enabled=False)],
    ids=["attention", "cuDNN"],
)
def test_other_settings_than_it_was_compiled_with(make, changed):
    def function(x):
        y = F.scaled_dot_product_attention(x, x, x).permute(0, 3, 1, 2)
        return F.conv2d(y, x.new_ones(8, 64, 1, 1))

    run, x = compiled(function), make(2, 4, 16, 64)
    assert_compiled_alike(run, function, x)
    with changed(), checked() as counts:
        assert_same_bits([run(x), run(x)], [function(x)] * 2)
    assert all("other settings" in reason for reason in eager_graphs(counts))
    assert_compiled_alike(run, function, x)


@pytest.mark.usefixtures("inductor")
def test_a_layout_that_tracing_did_not_foresee_costs_only_speed(make, monkeypatch):
    run, x = compiled(normed), make(4, 64)
    assert_compiled_alike(run, normed, x)
    for name, right in opaque.runners.items():
        if "softmax" in name:
            monkeypatch.setitem(
                opaque.runners, name, lambda *a, f=right: [y.mT.contiguous().mT for y in f(*a)]
            )
    with checked(), pytest.warns(RuntimeWarning, match="compiled form fails"):
        assert_same_bits(run(x), normed(x))


def test_a_graph_that_needs_gradients_runs_eagerly(make, calls):
    x, gradients = make(4, 64).requires_grad_(), []
    for run in (normed, compiled(normed)):
        with ditfuse.backend("triton"), ditfuse.counting() as counts:
            gradients += torch.autograd.grad(run(x)[:, 0].sum(), x)
    assert_same_bits(*gradients)
    assert counts.reasons == {"A graph runs eagerly: gradients are needed": 1} and not calls


def test_a_device_without_kernels_runs_eagerly(calls):
    x = torch.randn(4, 64)
    with ditfuse.counting() as counts:
        assert_same_bits(compiled(normed)(x), normed(x))
    assert "the tensors are on cpu" in eager_graphs(counts)[0] and not calls


def test_the_error_for_an_unknown_model_points_to_the_backend():
    with pytest.raises(TypeError, match=r'torch.compile\(model, backend="ditfuse"\)'):
        ditfuse.patch(Block(64, 1))


def test_pytorch_finds_it_by_its_entry_point_and_the_import_loads_no_compiler():
    code = """
import sys, torch, ditfuse
assert "torch._dynamo" not in sys.modules
print(torch.compile(torch.neg, backend="ditfuse")(torch.ones(1)).item())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "-1.0\n", result.stderr
