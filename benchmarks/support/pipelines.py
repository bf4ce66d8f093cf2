"""Whole pipelines of today's models with seeded random weights: published, or small for a CPU."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import diffusers
import torch
import transformers

from ditfuse.samples.autoencoders import AUTOENCODERS
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.pipeline import byte_tokenizer
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from ditfuse.samples.weights import seeded

_NARROW_TEXT = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8}


class _TextProcessor:
    """Stands for Qwen3-VL's processor, which needs torchvision even where there is no picture."""

    def __init__(self) -> None:
        self.tokenizer = byte_tokenizer()
        self.tokenizer.add_tokens(["<|image_pad|>"])

    def __call__(self, text: list[str], **options: Any) -> Any:
        return self.tokenizer(text, **options)

    def apply_chat_template(self, messages: Any, tokenize: bool = False, **options: Any) -> Any:
        content = messages[0]["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        return [self.tokenizer.encode(text)] if tokenize else text

    def create_mm_token_type_ids(self, prompts: list[list[int]]) -> list[list[int]]:
        return [[0] * len(prompt) for prompt in prompts]


def _qwen3_vl(class_name: str, changes: dict[str, int], device: str, small: bool) -> Any:
    """Its vision tower does not run for a prompt, so it is always small."""
    text = TEXT_ENCODERS["qwen3-vl"]
    config = text.config | changes
    if small:
        config |= text.narrow | _NARROW_TEXT | {"vocab_size": 260}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 1, "deepstack_visual_indexes": []}
    whole = transformers.Qwen3VLConfig(text_config=config, vision_config=vision)
    return seeded(lambda: getattr(transformers, class_name)(whole), torch.bfloat16, device)


@dataclass(frozen=True)
class Modular:
    blocks: str
    denoiser: str
    text_width: Callable[[int], dict[str, int]]
    """The denoiser's options that follow from the text encoder's width."""
    vae: str
    text_class: str = "Qwen3VLForConditionalGeneration"
    text_changes: dict[str, int] = field(default_factory=dict)
    depth: int | None = None
    scheduler: str = "FlowMatchEulerDiscreteScheduler"
    options: dict[str, Any] = field(default_factory=lambda: {"num_inference_steps": 4})

    def __call__(self, device: str, small: bool = False) -> Any:
        text = _qwen3_vl(self.text_class, self.text_changes, device, small)
        denoiser, vae = SAMPLES[self.denoiser], AUTOENCODERS[self.vae]
        denoiser = denoiser.shallow(self.depth) if self.depth else denoiser
        if small:
            denoiser = denoiser.small()
            vae = replace(vae, config=_SLIM_VAES[self.vae])
        denoiser = denoiser.with_config(**self.text_width(text.config.text_config.hidden_size))
        parts = {
            "text_encoder": text,
            "tokenizer": _TextProcessor() if self.denoiser == "flux3" else byte_tokenizer(),
            "processor": _TextProcessor(),
            "transformer": denoiser.model(torch.bfloat16, device),
            "vae": vae.model(torch.bfloat16, device),
            "scheduler": getattr(diffusers, self.scheduler)(),
        }
        blocks = getattr(diffusers, self.blocks)()
        for name in [name for name in blocks.sub_blocks if "upsampl" in name]:
            del blocks.sub_blocks[name]  # It would rewrite the prompt with a language model.
        pipeline = blocks.init_pipeline()
        pipeline.register_components(**{n: p for n, p in parts.items() if hasattr(pipeline, n)})
        return pipeline


_SLIM_VAES: dict[str, dict[str, Any]] = {
    "flux2": {"block_out_channels": (32,) * 4, "layers_per_block": 1},
    "qwen-image": {"base_dim": 8, "num_res_blocks": 1},
    "qwen-image-2.1": {"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1},
    "minimax-h3-image": {"block_out_channels": (32,) * 6, "decoder_num_layers": 1},
}


@dataclass(frozen=True)
class Sdxl:
    options: dict[str, Any] = field(default_factory=lambda: {"num_inference_steps": 4})

    def __call__(self, device: str, small: bool = False) -> Any:
        unet, vae = SAMPLES["sdxl"], AUTOENCODERS["kl"]
        unet, vae = (unet.small(), vae.small()) if small else (unet, vae)
        vae = replace(vae, config=vae.config | {"latent_channels": 4, "force_upcast": False})
        sizes = [(16, 1), (16, 1)] if small else [(768, 12), (1280, 32)]
        classes = transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection
        encoders = [_clip(cls, *size, device) for cls, size in zip(classes, sizes)]
        tokenizer = byte_tokenizer()
        tokenizer.model_max_length = 77
        return diffusers.StableDiffusionXLPipeline(
            vae.model(torch.bfloat16, device),
            *encoders,
            tokenizer,
            tokenizer,
            unet.with_config(sample_size=128).model(torch.bfloat16, device),
            diffusers.EulerDiscreteScheduler(),
            add_watermarker=False,
        )


def _clip(cls: Any, width: int, layers: int, device: str) -> Any:
    config = transformers.CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 1),
    )
    return seeded(lambda: cls(config), torch.bfloat16, device)


PIPELINES: dict[str, Modular | Sdxl] = {
    "MiniMax-H3 for pictures, 8 blocks, with a text encoder of Qwen3-VL-4B's width": Modular(
        "MiniMaxH3ImageBlocks",
        "minimax-h3-image",
        lambda width: {"text_dim": width},
        "minimax-h3-image",
        text_changes={"num_hidden_layers": 51},
        depth=8,
        scheduler="MiniMaxH3Scheduler",
        options={"min_generation_area": 1024},
    ),
    "Qwen-Image 2.1": Modular(
        "QwenImage21TurboAutoBlocks",
        "qwen-image21",
        lambda width: {"context_in_dim": width},
        "qwen-image-2.1",
        text_changes={"hidden_size": 4096, "intermediate_size": 12288},
    ),
    "Krea 2": Modular(
        "Krea2TurboAutoBlocks",
        "krea2",
        lambda width: {"text_hidden_dim": width, "num_text_layers": 12},
        "qwen-image",
        text_class="Qwen3VLModel",
    ),
    "FLUX.3": Modular(
        "Flux3DistilledAutoBlocks",
        "flux3",
        lambda width: {"joint_attention_dim": 8 * width, "flow_map": True},
        "flux2",
    ),
    "SDXL": Sdxl(),
}


def draw(name: str, pipeline: Any, size: int = 1024) -> Any:
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    given = {"prompt": "a fox in the snow", "height": size, "width": size, "generator": generator}
    result = pipeline(**given, **PIPELINES[name].options)
    return result.get("images")
