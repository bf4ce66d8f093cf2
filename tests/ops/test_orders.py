import pytest
import torch

from ditfuse.ops import orders
from tests.support import cuda_order
from tests.support.bits import as_on_gpu

CPU = torch.device("cpu")


@pytest.mark.cpu_only("asks the model of each release")
@pytest.mark.parametrize("release", ["older", "between", "newer"], indirect=True)
def test_each_order_is_told_by_its_result(release):
    asks = {"merge": orders.ask_merge, "erf": orders.ask_erf, "group": orders.ask_group_order}
    with as_on_gpu():
        assert {name: ask(CPU) for name, ask in asks.items()} == cuda_order.MODELLED
        assert orders._group_norm(CPU) == orders.GROUP_ORDERS[cuda_order.MODELLED["group"]]


@pytest.mark.gpu
def test_this_pytorch_has_known_orders():
    gpu = torch.device("cuda")
    assert orders._bits(orders._layer_norm_mean(gpu)) in orders.MERGES.values()
    assert orders._bits(orders._gelu(gpu)) in orders.ERFS.values()
    assert orders._group_norm(gpu) in orders.GROUP_ORDERS.values()
