"""Each text encoder at its published size and at a small one, with seeded random weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ditfuse.samples.calls import Config
from ditfuse.samples.weights import seeded


@dataclass(frozen=True)
class TextEncoder:
    title: str
    class_name: str
    config: Config
    narrow: Config = field(repr=False)
    tokens: int = 512
    """The length to which its pipelines pad a prompt."""

    def with_config(self, **changes: object) -> "TextEncoder":
        return replace(self, config=self.config | changes)

    def shallow(self, layers: int) -> "TextEncoder":
        return self.with_config(**{key: layers for key in self.config if key.endswith("_layers")})

    def small(self) -> "TextEncoder":
        return self.shallow(2).with_config(vocab_size=260, **self.narrow)

    def model(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        import transformers

        cls = getattr(transformers, self.class_name)
        return seeded(lambda: cls(cls.config_class(**self.config)), dtype, device)

    def inputs(self, tokens: int, device: torch.device | str, batch: int = 1) -> Config:
        """Prompts that are padded to one length, each a token shorter than the one before."""
        ids = torch.randint(256, (batch, tokens), generator=torch.Generator().manual_seed(1))
        mask = torch.arange(tokens) < (tokens - 1 - torch.arange(batch)).clamp(min=1)[:, None]
        return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def _decoder(words: int, width: int, inner: int, layers: int, heads: int, kv_heads: int) -> Config:
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_QWEN3_4B = _decoder(151936, 2560, 9728, 36, 32, 8) | {"head_dim": 128}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20}
_NARROW_CLIP = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_NARROW_CLIP |= {"bos_token_id": 0, "eos_token_id": 2}
_NARROW_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_T5_XXL = {
    "d_model": 4096,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
_NARROW_T5 = {"d_model": 64, "d_ff": 96, "num_heads": 2}

TEXT_ENCODERS = {
    "qwen3": TextEncoder("Qwen3-4B", "Qwen3ForCausalLM", _QWEN3_4B, _NARROW_DECODER),
    "qwen3-vl": TextEncoder(
        "Qwen3-VL-4B's language model", "Qwen3VLTextModel", _QWEN3_4B, _NARROW_DECODER
    ),
    "qwen2.5-vl": TextEncoder(
        "Qwen2.5-VL-7B's language model",
        "Qwen2_5_VLTextModel",
        _decoder(152064, 3584, 18944, 28, 28, 4),
        _NARROW_DECODER | {"hidden_size": 256, "bos_token_id": 0, "eos_token_id": 1},
    ),
    "llama": TextEncoder(
        "Llama 3 8B", "LlamaModel", _decoder(128320, 4096, 14336, 32, 32, 8), _NARROW_DECODER, 351
    ),
    "mistral": TextEncoder(
        "Mistral Small 3's language model",
        "MistralModel",
        _decoder(131072, 5120, 32768, 40, 32, 8) | {"head_dim": 128, "sliding_window": None},
        _NARROW_DECODER,
    ),
    "smollm3": TextEncoder(
        "SmolLM3-3B",
        "SmolLM3ForCausalLM",
        _decoder(128256, 2048, 11008, 36, 16, 4),
        _NARROW_DECODER
        | {"no_rope_layer_interval": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "gemma2": TextEncoder(
        "Gemma 2 2B", "Gemma2Model", _decoder(256000, 2304, 9216, 26, 8, 4), _NARROW_DECODER, 300
    ),
    "gemma3": TextEncoder(
        "Gemma 3 12B's language model",
        "Gemma3TextModel",
        _decoder(262208, 3840, 15360, 48, 16, 8),
        _NARROW_DECODER,
        1024,
    ),
    "clip": TextEncoder(
        "CLIP ViT-L", "CLIPTextModel", _CLIP_L | {"num_hidden_layers": 12}, _NARROW_CLIP, 77
    ),
    "clip-g": TextEncoder(
        "CLIP ViT-bigG",
        "CLIPTextModelWithProjection",
        _CLIP_G | {"num_hidden_layers": 32, "hidden_act": "gelu", "projection_dim": 1280},
        _NARROW_CLIP,
        77,
    ),
    "t5": TextEncoder("T5-XXL", "T5EncoderModel", _T5_XXL, _NARROW_T5),
    "umt5": TextEncoder(
        "UMT5-XXL", "UMT5EncoderModel", _T5_XXL | {"vocab_size": 256384}, _NARROW_T5
    ),
}
