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


_QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_NARROW_QWEN3 = {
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
    "qwen3": TextEncoder("Qwen3-4B", "Qwen3ForCausalLM", _QWEN3_4B, _NARROW_QWEN3),
    "qwen3-vl": TextEncoder(
        "Qwen3-VL-4B's language model", "Qwen3VLTextModel", _QWEN3_4B, _NARROW_QWEN3
    ),
    "t5": TextEncoder("T5-XXL", "T5EncoderModel", _T5_XXL, _NARROW_T5),
    "umt5": TextEncoder(
        "UMT5-XXL", "UMT5EncoderModel", _T5_XXL | {"vocab_size": 256384}, _NARROW_T5
    ),
}
