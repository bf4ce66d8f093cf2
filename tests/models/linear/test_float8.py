import pytest
import torch

from ditfuse.models.linear.float8 import RECIPES
from ditfuse.patching.patcher import report
from ditfuse.samples.linears import as_float8, block_linears
from tests.models.linear.contract import CopyableContract

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8"
)


class TestFloat8(CopyableContract):
    recipes, op = RECIPES, "quantise"

    def convert(self, model, names):
        as_float8(model, names, per_row=True)

    @pytest.mark.parametrize("per_row", [True, False], ids=["row", "tensor"])
    def test_projections_share_their_quantised_input(self, rig, calls, per_row):
        rig.enable(lambda model: as_float8(model, block_linears(model), per_row), "after")
        rig.assert_same()
        assert len(calls) == len(block_linears(rig.stock)) - 4
        assert report(rig.twin).reasons == {}
