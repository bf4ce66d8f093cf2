import torch

from ditfuse.runtime.guards import matcher


def test_a_repeated_tensor_must_be_repeated_and_each_must_be_alike():
    x, y = torch.zeros(2), torch.zeros(3)
    matches, other = matcher([x, y, x]), x.clone()
    assert matches(x, y, x) and matches(other, y.clone(), other)
    assert not matches(x, y, other)
    assert not matches(x, y.double(), x)
    assert not matches(y, x, y)
