"""What every kind of linear must survive. Each kind's test file has subclasses."""

import copy

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from peft import LoraConfig

from ditfuse.patching import forwards
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.reporting import report
from ditfuse.runtime.operator import Operator
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.linears import block_linears
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.denoisers.contract import either_order
from tests.models.rig import Rig
from tests.models.text.contract import assert_same


def lora_config(model, rank=4, **options):
    names = [
        name.removesuffix(".base_layer") for name in block_linears(model) if "lora_" not in name
    ]
    return LoraConfig(
        r=rank, lora_alpha=3, target_modules=names, init_lora_weights=False, **options
    )


def add_lora(model, name="default", **options):
    model.add_adapter(lora_config(model, **options), name)
    for key, parameter in model.named_parameters():
        if f".{name}." in key:
            parameter.data = parameter.data.to(torch.bfloat16)
    model.eval().requires_grad_(False)


class Contract:
    recipes = ()
    op = ""
    """The op that shows that this kind's recipe ran."""

    def convert(self, model, names):
        """Gives the named linears this kind."""
        raise NotImplementedError

    def convert_blocks(self, model):
        self.convert(model, block_linears(model))

    @pytest.fixture
    def rig(self, device):
        return Rig(SAMPLES["flux2"].small(), device)

    @pytest.fixture
    def calls(self, monkeypatch):
        """The calls of this kind's op."""
        seen, call = [], Operator.__call__

        def recording(operator, fields, outs):
            seen.extend([fields] * (operator.name == self.op))
            return call(operator, fields, outs)

        monkeypatch.setattr(Operator, "__call__", recording)
        return seen

    @pytest.mark.smoke
    def test_recipes_know_the_installed_code(self):
        assert [recipe.outdated() for recipe in self.recipes] == [False] * len(self.recipes) != []

    @either_order
    @pytest.mark.smoke
    def test_same_bits_and_no_fallback_in_bf16(self, rig, calls, order):
        rig.enable(self.convert_blocks, order)
        rig.assert_same()
        with torch.inference_mode():
            rig.assert_same()
        assert calls and report(rig.twin).reasons == {}

    def test_in_a_text_encoder(self, device, calls):
        sample = TEXT_ENCODERS["qwen3"].small().with_config(hidden_size=256, intermediate_size=256)
        stock = sample.shallow(1).model(torch.bfloat16, device)
        twin = patch(copy.deepcopy(stock))
        for model in (stock, twin):
            torch.manual_seed(1)
            self.convert(
                model, [name for name, _ in model.named_modules() if name.endswith("_proj")]
            )
        assert_same(stock, twin, least=3, **sample.inputs(16, device))
        assert calls and report(twin).reasons == {}

    @either_order
    @pytest.mark.parametrize("kind", ["model", "sequential", "block_level", "leaf_level"])
    def test_offloading(self, rig, calls, order, kind):
        if kind in self.stock_cannot:
            pytest.skip("stock fails at this")

        def offload(model):
            self.convert_blocks(model)
            if kind == "model":
                accelerate.cpu_offload_with_hook(model.cpu(), rig.device)
            elif kind == "sequential":
                accelerate.cpu_offload(model.cpu(), rig.device)
            else:
                options = {"num_blocks_per_group": 1} if kind == "block_level" else {}
                apply_group_offloading(model.cpu(), rig.device, offload_type=kind, **options)

        rig.enable(offload, order)
        rig.assert_same()
        assert calls or kind in ("sequential", "leaf_level")

    stock_cannot = ()

    def test_hooks_on_the_linears_see_and_change_the_same(self, rig):
        def hook_all(model):
            self.convert_blocks(model)
            model.seen = []
            for name in block_linears(model):
                linear = model.get_submodule(name)
                linear.register_forward_pre_hook(
                    lambda _, args: args[0].data.mul_(0.9) is None or None
                )
                linear.register_forward_hook(lambda _, args, y: model.seen.append(y))

        rig.enable(hook_all, "after")
        rig.assert_same()
        assert all(map(torch.equal, rig.twin.seen, rig.stock.seen))
        assert len(rig.twin.seen) == len(rig.stock.seen) > 0

    def test_with_a_lora_on_top(self, rig, calls):
        def convert(model):
            self.convert_blocks(model)
            add_lora(model, "top")

        rig.enable(convert, "after")
        rig.assert_same()
        assert calls and report(rig.twin).reasons == {}

    def test_weights_stay_and_unpatch_stops_it(self, rig, calls):
        rig.enable(self.convert_blocks, "before")
        places = [(w.dtype, w.shape, id(w)) for w in rig.twin.parameters()]
        rig.assert_same()
        assert [(w.dtype, w.shape, id(w)) for w in rig.twin.parameters()] == places
        calls.clear()
        rig.run(rig.stock), rig.run(unpatch(rig.twin))
        assert calls == []

    def test_unknown_code_costs_only_speed(self, rig, calls, monkeypatch):
        recipe = self.recipes[0]
        stock = forwards.stock_of(getattr(recipe.stock_class, recipe.method))
        monkeypatch.setattr(recipe.stock_class, recipe.method, lambda *a, **k: stock(*a, **k))
        rig.enable(self.convert_blocks, "after")
        with pytest.warns(RuntimeWarning, match="unfused"):
            rig.assert_same()
        assert calls == []
        assert [r for r in report(rig.twin).reasons if r.startswith(f"{recipe.layer}: its code")]

    @pytest.mark.gpu
    @pytest.mark.parametrize("family", ["flux2", "wan", "qwen-image"])
    def test_published_width(self, calls, family):
        rig = Rig(SAMPLES[family].shallow(1), "cuda", batch=1 if family == "wan" else 2)
        rig.enable(self.convert_blocks, "before")
        rig.assert_same()
        assert calls and report(rig.twin).reasons == {}


class CopyableContract(Contract):
    def test_a_copy_is_fused_too(self, rig, calls):
        rig.enable(self.convert_blocks, "before")
        rig.twin = copy.deepcopy(rig.twin)
        rig.assert_same()
        assert calls
