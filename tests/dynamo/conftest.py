import pytest
import torch

from ditfuse.dynamo import pointwise
from tests.dynamo.rig import spy_on_graphs


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    return spy_on_graphs(monkeypatch)


@pytest.fixture
def inductor(monkeypatch):
    """A CPU uses Inductor too, with its C++ compiler."""
    monkeypatch.setattr(pointwise, "has_inductor", lambda device: True)
