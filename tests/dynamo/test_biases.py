import pytest
import torch
import torch.nn.functional as F

from ditfuse.dynamo import biases
from tests.dynamo.rig import assert_compiled_alike, compiled
from tests.support.bits import assert_same_bits
from tests.support.tensors import maker

SETTINGS = [1, 1], [0, 0], [1, 1], False, [0, 0], 1


@pytest.mark.parametrize("apart", [False, True])
def test_the_two_parts_add_up_to_the_convolution(apart, monkeypatch):
    x, weight = torch.tensor([[[[2.0, 0.0]]]]), torch.tensor([3.0, -1.0]).view(2, 1, 1, 1)
    bias = torch.tensor([0.5, -0.0])
    if apart:
        own = torch._C._select_conv_backend(x, weight, bias, *SETTINGS)
        monkeypatch.setattr(biases, "_ADD_AFTERWARDS", (own,))
    y, rest = biases.convolution_and_bias(x, weight, bias, *SETTINGS)
    assert (y + rest).flatten().tolist() == [6.5, 0.5, -2.0, 0.0]
    assert_same_bits(rest.flatten(), bias if apart else torch.tensor([-0.0, -0.0]))
    assert rest.data_ptr() != bias.data_ptr()


def two_convolutions(tokens, weight, bias):
    x = F.conv2d(tokens.permute(0, 3, 1, 2), weight, bias, padding=1)
    up, gate = F.conv2d(x, weight[:, :1], bias, padding=1, groups=16).chunk(2, 1)
    return up * gate.relu()


@pytest.mark.usefixtures("inductor")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bias_joins_pointwise_work_and_otherwise_stays_in_its_call(device, calls, dynamic):
    make, run = maker(device, torch.bfloat16), compiled(two_convolutions, dynamic=dynamic)
    weights = [torch.nn.Parameter(x) for x in (make(16, 16, 3, 3), make(16))]
    for height in (5, 9)[: 1 + dynamic]:
        assert_compiled_alike(run, two_convolutions, make(2, height, 7, 16), *weights)
    assert (calls["eager biases"], calls["eager convolution"]) == ((1, 1) if dynamic else (0, 2))
    assert calls["aten add.Tensor"] == (dynamic or device == "cuda")


@pytest.mark.usefixtures("inductor")
def test_with_fixed_sizes_the_bias_is_read_where_it_lies(device, calls, monkeypatch):
    def function(x, weight, bias):
        return 2 * F.conv2d(x, weight, bias)

    monkeypatch.setattr(biases, "_adds_afterwards", lambda *call: True)
    given = [torch.randint(-4, 5, shape).float() for shape in ((2, 3, 4, 4), (5, 3, 1, 1), (5,))]
    assert_compiled_alike(compiled(function), function, *(x.to(device) for x in given))
    assert calls["eager convolution"] == calls["aten add.Tensor"] == 1 and not calls["eager biases"]
