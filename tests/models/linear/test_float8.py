import inspect
import runpy

import pytest
import torch
from torch import nn

from ditfuse.models.linear import float8
from ditfuse.models.linear.float8 import FAMILY
from ditfuse.patching.reporting import report
from ditfuse.runtime.operator import Operator
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.linears import as_float8, block_linears
from tests.models.linear.contract import CopyableContract
from tests.models.rig import Rig, on_kernels

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8"
)


class TestFloat8(CopyableContract):
    recipes, op = FAMILY.parts, "quantise"

    def convert(self, model, names):
        as_float8(model, names, per_row=True)

    @pytest.mark.parametrize("per_row", [True, False], ids=["row", "tensor"])
    def test_projections_share_their_quantised_input(self, rig, calls, per_row):
        rig.enable(lambda model: as_float8(model, block_linears(model), per_row), "after")
        rig.assert_same()
        assert len(calls) == len(block_linears(rig.stock)) - 4 - 5 * per_row  # Norms took those.
        assert sum(call[4] is not None for call in calls) == 3 * per_row  # They took SwiGLU too.
        assert report(rig.twin).reasons == {}

    @pytest.mark.parametrize("family", ["flux", "qwen-image", "wan"])
    def test_norms_quantise_for_their_linears(self, device, family, monkeypatch):
        rig, names, call = Rig(SAMPLES[family].small(), device), [], Operator.__call__
        monkeypatch.setattr(
            Operator, "__call__", lambda op, *a: names.append(op.name) or call(op, *a)
        )
        rig.enable(self.convert_blocks, "after")
        rig.assert_same()
        assert {"modulate_quantise", "residual_modulate_quantise"} <= set(names)
        assert report(rig.twin).reasons == {}

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_a_layer_may_change_a_norms_result_before_its_linear(self, rig, mode):
        def convert(model):
            self.convert_blocks(model)
            mlp = model.transformer_blocks[0].ff
            mlp.linear_in = nn.Sequential(nn.SiLU(inplace=True), mlp.linear_in)

        rig.enable(convert, "after")
        with mode():
            rig.assert_same()

    @pytest.mark.parametrize(
        ("per_row", "is_sm_90", "fused"),
        [(True, False, True), (False, True, True), (True, True, False)],
    )
    def test_with_mslk_installed_only_what_torchao_gives_it_is_declined(
        self, rig, monkeypatch, per_row, is_sm_90, fused
    ):
        as_float8(rig.stock, ["proj_out"], per_row)
        monkeypatch.setattr(float8.stock, "_is_mslk_available", lambda: True)
        monkeypatch.setattr(float8.stock, "is_sm_at_least_90", lambda: is_sm_90)
        monkeypatch.setattr(float8, "_has_mslk", float8._has_mslk.__wrapped__)
        weight = rig.stock.proj_out.weight
        with on_kernels():
            y = float8.linear.fused(None, (), (rig.noise(4, weight.shape[1]), weight), {})
        assert isinstance(y, torch.Tensor) if fused else "MSLK" in y.reason


def test_it_knows_torchaos_code_with_its_blockwise_product_renamed(tmp_path, monkeypatch):
    source = inspect.getsource(float8.stock._float8_addmm_impl)
    (tmp_path / "main.py").write_text(source.replace("= blockwise_fp8", "= _blockwise_fp8"))
    renamed = runpy.run_path(tmp_path / "main.py", vars(float8.stock))["_float8_addmm_impl"]
    assert "_blockwise_fp8_gemm" in renamed.__code__.co_names
    monkeypatch.setattr(float8.stock, "_float8_addmm_impl", renamed)
    assert not float8.linear.outdated()
