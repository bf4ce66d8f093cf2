import pytest
import torch

from ditfuse.models.denoisers import kandinsky5
from ditfuse.samples.denoisers import SAMPLES
from tests.models.denoisers.contract import FamilyContract


@pytest.mark.without_a_gpu("smoke")
class TestKandinsky5(FamilyContract):
    family, sample = kandinsky5.FAMILY, SAMPLES["kandinsky5"]
    cacheable = capturable = False
    unfused_in_training = ("Kandinsky5Attention",)
    test_no_fallback_with_every_weight_cast = None  # Stock needs its time embedding in fp32.
    test_a_float64_model_runs_as_stock = None  # Stock cannot.
    test_fused_projections = None  # Stock has none.

    def with_heads(self, sample, choose):
        return sample.with_config(model_dim=64 * choose([1, 2, 3]))

    def test_a_sparse_mask_is_made_from_stocks_queries_and_keys(self, rig, monkeypatch):
        def mask(q, k, sta_mask, thr):
            return (q.transpose(1, 2).float() @ k.permute(0, 2, 3, 1).float() > thr) | sta_mask

        monkeypatch.setattr(kandinsky5.stock, "nablaT_v2", mask)
        rig.assert_all_fused()
        dense, own = rig.assert_same(), torch.eye(12, dtype=torch.bool, device=rig.device)
        sparse = {"to_fractal": False, "sta_mask": own, "P": 0.0}
        assert not torch.equal(rig.assert_same(sparse_params=sparse), dense)
