import dataclasses

import pytest

from ditfuse.models.denoisers import hidream
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract
from tests.models.rig import Rig


@pytest.mark.without_a_gpu("smoke")
class TestHiDream(FamilyContract):
    family, sample = hidream.FAMILY, SAMPLES["hidream"]
    cacheable = capturable = False
    first_grid = (4, 6)  # A square has no mask, and so other kernels.
    unrouted = (("num_routed_experts", 2),)
    unfused_in_training = ("HiDreamAttention",)
    test_fused_projections = None  # Stock has none.
    # Stock's experts do not compile as one graph.
    test_blocks_compile_as_many_graphs_as_stocks = test_compiled_blocks_keep_eagers_bits = None

    @pytest.mark.smoke
    def test_a_square_picture_which_has_no_mask(self, device):
        Rig(dataclasses.replace(self.sample.small(), grid=(1, 3, 3)), device).assert_all_fused()
