import pytest
import torch

from ditfuse.ops import orders
from tests.support import cuda_order

CPU = torch.device("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="asks the model of each release")
@pytest.mark.usefixtures("release")
def test_each_order_is_told_by_its_result():
    with cuda_order.CudaArithmetic():
        assert {"merge": orders.ask_merge(CPU), "erf": orders.ask_erf(CPU)} == cuda_order.MODELLED


@pytest.mark.gpu
def test_this_pytorch_has_known_orders():
    for table, ask in ((orders.MERGES, orders._layer_norm_mean), (orders.ERFS, orders._gelu)):
        assert ask(torch.device("cuda")).view(torch.int32).item() % 2**32 in table.values()
