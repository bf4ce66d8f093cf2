import pytest
import torch

from ditfuse.models.vae.dc import FAMILY
from ditfuse.patching.reporting import report
from ditfuse.samples.autoencoders import AUTOENCODERS
from tests.models.vae.contract import Contract
from tests.support.cuda_autocast import cudas_autocast, mixed_precisions


@pytest.mark.without_a_gpu("smoke")
class TestDC(Contract):
    family, sample = FAMILY, AUTOENCODERS["dc"]

    def enable_small_tiles(self, vae):
        vae.enable_tiling(8, 8, 4, 4)

    @mixed_precisions
    def test_autocast(self, device, weights, products, widens_rms):
        """A norm whose weight has the other 16-bit dtype is PyTorch's."""
        pair = self.pair(device, dtype=weights)
        with cudas_autocast(device, products, widens_rms):
            pair.assert_same()
        is_mixed = {weights, products} == {torch.bfloat16, torch.float16}
        assert ["RMSNorm" in reason for reason in report(pair.twin).reasons] == [True] * is_mixed
