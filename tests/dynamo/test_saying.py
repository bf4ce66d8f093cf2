"""What the backend tells its user."""

import warnings

import pytest
import torch

from ditfuse.dynamo import backend as compile_backend
from ditfuse.patching.verification import verify
from ditfuse.samples.others import Block
from tests.dynamo.rig import checked, compiled, eager_graphs, ops_run


@pytest.fixture
def block(device):
    torch.compiler.reset()
    inputs = [torch.randn(shape).to(device) for shape in ((1, 16, 64), (1, 64))]
    return Block(width=64, heads=2).to(device), inputs


def test_gradients_warn_once(block):
    inputs, run = block[1], compiled(block[0], dynamic=False)
    compile_backend._warn_of_gradients.cache_clear()
    with checked() as counts, torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(*inputs), run(inputs[0][:, :8], inputs[1])
    assert sum("use torch.no_grad()" in str(own.message) for own in caught) == 1
    assert eager_graphs(counts) == ["A graph runs eagerly: gradients are needed"]


def test_disabled_it_runs_every_graph_eagerly(block, monkeypatch):
    monkeypatch.setenv("DITFUSE_DISABLE", "1")
    with checked() as counts:
        compiled(block[0])(*block[1])
    assert ops_run(counts) == 0
    assert eager_graphs(counts) == ["A graph runs eagerly: DITFUSE_DISABLE is set"]


def test_verify_compares_a_compiled_model_with_its_eager_code(block, monkeypatch):
    run = compiled(block[0])
    with checked():
        found = verify(run, *block[1])
        assert found.identical and ops_run(found.report) > 0
        call = compile_backend.Graph.__call__
        monkeypatch.setattr(
            compile_backend.Graph, "__call__", lambda *inputs: [y + 1 for y in call(*inputs)]
        )
        assert not verify(run, *block[1]).identical
