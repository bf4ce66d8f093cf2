import pytest
import torch
from peft import LoHaConfig, LoraConfig, inject_adapter_in_model
from peft.utils.hotswap import prepare_model_for_compiled_hotswap

from ditfuse.models.linear.lora import FAMILY
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.linears import block_linears, with_loras
from tests.models.linear.contract import CopyableContract, add_lora
from tests.models.rig import Rig
from tests.support.frames import assert_fewer_frames

pytestmark = pytest.mark.without_a_gpu


class TestLora(CopyableContract):
    recipes, op = FAMILY.parts, "low_rank"

    def convert(self, model, names):
        config = LoraConfig(r=8, lora_alpha=5, target_modules=names, init_lora_weights=False)
        inject_adapter_in_model(config, model).to(torch.bfloat16).eval().requires_grad_(False)

    @pytest.mark.cpu_only("it launches nothing")
    @pytest.mark.parametrize("batch", [1, 4], ids=["too few rows for a kernel", "enough"])
    def test_three_adapters_run_fewer_python_frames_than_stocks(self, batch):
        rig = Rig(SAMPLES["flux2"].small(), "cpu", batch=batch)
        with_loras(rig.stock, block_linears(rig.stock), 3, rank=4)
        assert_fewer_frames(rig.stock, patch(rig.twin), rig.inputs)

    def test_three_adapters_are_switched_fused_and_unloaded(self, rig, calls):
        def load(model):
            for name, rank in zip("abc", (4, 32, 16)):
                add_lora(model, name, rank=rank)
            model.set_adapters(["c", "a", "b"], [0.3, -1.0, 0.7])

        rig.enable(load, "after")
        outputs = [rig.assert_same()]
        assert [call[3] for call in calls] == [(16, 4, 32)] * (len(block_linears(rig.stock)) // 7)
        for change in (
            lambda m: m.set_adapters(["b"], 0.5),
            lambda m: m.fuse_lora(adapter_names=["b"], lora_scale=2),
            lambda m: m.unfuse_lora(),
            lambda m: m.disable_lora(),
        ):
            change(rig.stock), change(rig.twin)
            outputs.append(rig.assert_same())
            assert not torch.equal(*outputs[-2:])
        assert report(rig.twin).reasons == {}

    def test_high_ranks_take_several_passes(self, rig, calls, monkeypatch):
        def load(model):
            for name in "abc":
                add_lora(model, name)
            model.set_adapters([*"abc"])

        monkeypatch.setattr("ditfuse.models.linear.lora.MOST_RANKS", 32)
        rig.enable(load, "after")
        rig.assert_same()
        assert [call[3] for call in calls[:2]] == [(4, 4), (4,)]

    @pytest.mark.filterwarnings("ignore:.*lora_bias")
    @pytest.mark.parametrize("oddity", ["fp32", "bias", "tensor scaling", "dropout"])
    def test_an_odd_adapter_between_two_usual_ones(self, rig, oddity):
        def load(model):
            add_lora(model, "a")
            add_lora(
                model, "odd", lora_bias=oddity == "bias", lora_dropout=0.5 * (oddity == "dropout")
            )
            add_lora(model, "c")
            model.set_adapters(["a", "odd", "c"], [1.0, 0.37, 1.0])
            for name, module in model.named_modules():
                if oddity == "fp32" and name.endswith(".odd"):
                    module.float()
            if oddity == "tensor scaling":
                prepare_model_for_compiled_hotswap(model)
            model.requires_grad_(False)

        rig.enable(load, "after")
        rig.assert_same()
        assert report(rig.twin).reasons == {}

    def test_dora_runs_as_stock_and_is_reported(self, rig, calls):
        rig.enable(lambda model: add_lora(model, use_dora=True), "after")
        rig.assert_same()
        assert (calls, list(report(rig.twin).reasons)) == (
            [],
            ["LoRA: it has a DoRA or another variant"],
        )

    def test_other_adapters_run_as_stock_and_are_reported(self, rig):
        def load(model):
            config = LoHaConfig(r=2, target_modules=["to_q"], init_weights=False)
            inject_adapter_in_model(config, model).to(torch.bfloat16)

        rig.enable(load, "after")
        rig.assert_same()
        assert report(rig.twin).reasons == {"Linear: it is a kind of adapter that has no recipe": 1}
