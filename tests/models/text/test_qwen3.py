import copy

import pytest
import torch
import transformers

from ditfuse.models.text import qwen3  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.patching.search import family_in
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from ditfuse.samples.weights import seeded
from tests.models.rig import on_kernels
from tests.models.text.contract import Contract, assert_same
from tests.support.bits import assert_same_bits
from tests.support.frames import assert_fewer_frames


class TestQwen3(Contract):
    family, sample = family_in(TABLE["text.qwen3"]), TEXT_ENCODERS["qwen3"]

    @pytest.mark.cpu_only("it launches nothing")
    @pytest.mark.parametrize("hooked", [False, True])
    def test_a_warm_layer_runs_fewer_python_frames_than_stocks(self, hooked):
        inputs = self.sample.inputs(8, "cpu") | {"output_hidden_states": hooked}
        assert_fewer_frames(*self.pair("cpu"), inputs)

    def test_a_registered_attention_function_gets_the_real_module(self, device, monkeypatch):
        table, seen, twin = (
            transformers.AttentionInterface._global_mapping,
            [],
            self.pair(device)[1],
        )
        usual = table["sdpa"]
        monkeypatch.setitem(table, "sdpa", lambda m, *a, **k: seen.append(m) or usual(m, *a, **k))
        with on_kernels():
            twin(**self.sample.inputs(5, device))
        assert seen == [layer.self_attn for layer in twin.model.layers]
        assert report(twin).fused > 0

    def test_generation_with_a_cache(self, device):
        stock, twin = self.pair(device)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        ids = self.sample.inputs(5, device)["input_ids"]
        with on_kernels():
            got, due = (m.generate(ids, do_sample=False, **options).logits for m in (twin, stock))
        assert_same_bits(got, due)
        assert report(twin).fused > 0 == report(twin).fallback


class TestQwen3VL(Contract):
    family, sample = family_in(TABLE["text.qwen3_vl"]), TEXT_ENCODERS["qwen3-vl"]

    def test_inside_the_model_that_sees_pictures(self, device):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": [0]}
        config = transformers.Qwen3VLConfig(
            text_config=self.sample.small().config, vision_config=vision, image_token_id=259
        )
        cls = transformers.Qwen3VLForConditionalGeneration
        stock = seeded(lambda: cls(config), torch.bfloat16, device)
        twin = patch(copy.deepcopy(stock))
        ids = torch.tensor([[1, 259, 259, 2, 3]], device=device)
        picture = {
            "pixel_values": torch.randn(8, 24, device=device),
            "image_grid_thw": torch.tensor([[1, 2, 4]], device=device),
            "mm_token_type_ids": (ids == 259).int(),
        }
        assert_same(stock, twin, input_ids=ids, **picture)
        assert report(twin).reasons == {}
