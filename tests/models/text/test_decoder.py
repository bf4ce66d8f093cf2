import copy

import pytest
import torch
import transformers

from ditfuse.models.text import decoder  # noqa: F401  It ties this file to its recipes.
from ditfuse.patching.family import TABLE
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.patching.search import family_in
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from ditfuse.samples.weights import seeded
from tests.models.rig import on_kernels
from tests.models.text.contract import LayersContract, assert_same
from tests.support.bits import assert_same_bits

essentials = pytest.mark.without_a_gpu("essential", "smoke")
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
EYES |= {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2}


def pixels(device):
    return {"pixel_values": torch.randn(1, 3, 4, 4, device=device, dtype=torch.bfloat16)}


def prompt_with_patches(device):
    ids = torch.tensor([[1, 259, 259, 2, 3]], device=device)
    picture = {
        "pixel_values": torch.randn(8, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 2, 4]], device=device),
        "mm_token_type_ids": (ids == 259).int(),
    }
    return ids, picture


def assert_fused_inside(cls, config, ids, more, left=()):
    stock = seeded(lambda: cls(config), torch.bfloat16, ids.device)
    twin = patch(copy.deepcopy(stock))
    assert_same(stock, twin, input_ids=ids, **more)
    assert report(twin).reasons.keys() <= {*left}


class TestQwen3(LayersContract):
    family, sample = family_in(TABLE["text.qwen3"]), TEXT_ENCODERS["qwen3"]

    def test_a_checkpointed_layer_leaves_its_cache_as_stock_does(self, device):
        inputs, lengths = self.sample.inputs(5, device), []
        for model in self.pair(device):
            model.gradient_checkpointing_enable()
            model.disable_input_require_grads()
            cache = transformers.DynamicCache()
            with on_kernels(gradients=True):
                model.train().requires_grad_(False)(**inputs, past_key_values=cache)
            lengths.append(cache.get_seq_length())
        assert lengths[0] == lengths[1]

    def test_generation_with_a_cache(self, device):
        stock, twin = self.pair(device)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        ids = self.sample.inputs(5, device)["input_ids"]
        with on_kernels():
            got, due = (m.generate(ids, do_sample=False, **options).logits for m in (twin, stock))
        assert_same_bits(got, due)
        assert report(twin).fused > 0 == report(twin).fallback


@essentials
class TestQwen3VL(LayersContract):
    family, sample = family_in(TABLE["text.qwen3_vl"]), TEXT_ENCODERS["qwen3-vl"]

    @pytest.mark.essential
    def test_inside_the_model_that_sees_pictures(self, device):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": [0]}
        config = transformers.Qwen3VLConfig(
            text_config=self.sample.small().config, vision_config=vision, image_token_id=259
        )
        ids, picture = prompt_with_patches(device)
        assert_fused_inside(transformers.Qwen3VLForConditionalGeneration, config, ids, picture)


@essentials
class TestQwen25VL(LayersContract):
    family, sample = family_in(TABLE["text.qwen2_5_vl"]), TEXT_ENCODERS["qwen2.5-vl"]

    @pytest.mark.essential
    def test_inside_the_model_that_sees_pictures(self, device):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": 256, "patch_size": 2, "window_size": 8}
        config = transformers.Qwen2_5_VLConfig(
            text_config=self.sample.small().config, vision_config=vision, image_token_id=259
        )
        ids, picture = prompt_with_patches(device)
        assert_fused_inside(transformers.Qwen2_5_VLForConditionalGeneration, config, ids, picture)


@essentials
class TestLlama(LayersContract):
    family, sample = family_in(TABLE["text.llama"]), TEXT_ENCODERS["llama"]

    @pytest.mark.essential
    def test_inside_llava(self, device):
        config = transformers.LlavaConfig(
            text_config=self.sample.small().config | {"model_type": "llama"},
            vision_config=EYES | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
            image_token_index=259,
        )
        ids = torch.tensor([[1, 259, 259, 259, 259, 2]], device=device)
        assert_fused_inside(transformers.LlavaForConditionalGeneration, config, ids, pixels(device))


@essentials
class TestMistral(LayersContract):
    family, sample = family_in(TABLE["text.mistral"]), TEXT_ENCODERS["mistral"]

    @pytest.mark.essential
    def test_inside_mistral_3_with_a_window(self, device):
        text = self.sample.small().config | {"model_type": "mistral", "sliding_window": 2}
        config = transformers.Mistral3Config(text_config=text, vision_config=dict(EYES))
        ids = self.sample.inputs(5, device)["input_ids"]
        assert_fused_inside(transformers.Mistral3ForConditionalGeneration, config, ids, {})


@essentials
class TestSmolLM3(LayersContract):
    family, sample = family_in(TABLE["text.smollm3"]), TEXT_ENCODERS["smollm3"]


@essentials
class TestGemma2(LayersContract):
    family, sample = family_in(TABLE["text.gemma2"]), TEXT_ENCODERS["gemma2"]

    @pytest.mark.essential
    def test_a_gelu_that_is_spelt_out(self, device):
        def spell_out(model):
            model.layers[0].mlp.act_fn = transformers.activations.GELUTanh(True)

        stock, twin = self.pair(device, feature=spell_out)
        assert_same(stock, twin, **self.sample.inputs(5, device))
        assert ["activation" in reason for reason in report(twin).reasons] == [True]


@essentials
class TestGemma3(LayersContract):
    family, sample = family_in(TABLE["text.gemma3"]), TEXT_ENCODERS["gemma3"]

    @pytest.mark.essential
    def test_inside_the_model_that_sees_pictures(self, device):
        config = transformers.Gemma3Config(
            text_config=self.sample.small().config,
            vision_config=dict(EYES),
            mm_tokens_per_image=4,
            image_token_index=259,
        )
        ids = torch.tensor([[1, 259, 259, 259, 259, 2]], device=device)
        picture = pixels(device) | {"token_type_ids": (ids == 259).int()}
        cls = transformers.Gemma3ForConditionalGeneration
        # Its projector gives a norm transposed patches.
        why = "PyTorch takes the mean of a strided axis in another order, so it does the norm"
        assert_fused_inside(cls, config, ids, picture, left=[f"modulate: {why}"])
