"""The table of families. A family's recipes are imported once one of its classes is met."""

import functools
import importlib
from typing import Any

from ditfuse.patching.family import TABLE, Family, Kind, Row


def _add(kind: Kind, name: str, model: str, *files: str, recipes: str = "", **options: Any) -> None:
    """The file of `recipes` is the family's own, unless it has another's architecture."""
    folder = kind.value
    key = name if kind is Kind.DENOISER else f"{folder}.{name}"

    @functools.cache  # A second recipe for a class would take the place of the first.
    def load() -> Family:
        stock = importlib.import_module(files[0])
        own = importlib.import_module(f".{folder}.{recipes or name}", __name__)
        return own.family(stock, **options) if options else own.FAMILY

    TABLE[key] = Row(kind, model, files, load)


def _denoiser(name: str, model: str, file: str = "", *more: str, **options: Any) -> None:
    file = file if "." in file else f"transformers.transformer_{file or name}"
    files = (f"diffusers.models.{own}" for own in (file, *more))
    _add(Kind.DENOISER, name, model, *files, **options)


def _vae(name: str, model: str, file: str, *more: str, **options: Any) -> None:
    files = (f"diffusers.models.autoencoders.{own}" for own in (f"autoencoder_kl{file}", *more))
    _add(Kind.VAE, name, f"AutoencoderKL{model}", *files, **options)


def _text(name: str, model: str, **options: Any) -> None:
    _add(Kind.TEXT_ENCODER, name, model, f"transformers.models.{name}.modeling_{name}", **options)


_denoiser("flux2", "Flux2Transformer2DModel")
_denoiser("flux", "FluxTransformer2DModel")
_denoiser("qwen_image", "QwenImageTransformer2DModel", "qwenimage")
_denoiser("wan", "WanTransformer3DModel")
_denoiser("z_image", "ZImageTransformer2DModel")
_denoiser("sd3", "SD3Transformer2DModel", "", "attention")
_denoiser("hunyuan_video", "HunyuanVideoTransformer3DModel")
_denoiser("ltx2", "LTX2VideoTransformer3DModel")
_denoiser("minimax_h3", "MiniMaxH3Transformer3DModel")
_denoiser("minimax_h3_image", "MiniMaxH3ImageTransformer2DModel", recipes="minimax_h3")
_denoiser("qwen_image21", "QwenImage21Transformer2DModel", "qwenimage21")
_denoiser("krea2", "Krea2Transformer2DModel")
_denoiser("flux3", "Flux3Transformer2DModel")
_denoiser("wan_vace", "WanVACETransformer3DModel")
_denoiser("chroma", "ChromaTransformer2DModel")
_denoiser("hunyuan_video15", "HunyuanVideo15Transformer3DModel")
_denoiser("cosmos", "CosmosTransformer3DModel")
_denoiser(
    "longcat_image", "LongCatImageTransformer2DModel", recipes="flux_like", prefix="LongCatImage"
)
_denoiser("ovis_image", "OvisImageTransformer2DModel", recipes="flux_like", prefix="OvisImage")
_denoiser("bria_fibo", "BriaFiboTransformer2DModel", recipes="flux_like", prefix="BriaFibo")
_denoiser("skyreels_v2", "SkyReelsV2Transformer3DModel")
_denoiser("sana", "SanaTransformer2DModel", "transformers.sana_transformer")
_denoiser("cogvideox", "CogVideoXTransformer3DModel", "transformers.cogvideox_transformer_3d")
_denoiser("ltx", "LTXVideoTransformer3DModel")
_denoiser("kandinsky5", "Kandinsky5Transformer3DModel", "kandinsky")
_denoiser("hidream", "HiDreamImageTransformer2DModel", "hidream_image")
_denoiser("z_image_control", "ZImageControlNetModel", "controlnets.controlnet_z_image")
_denoiser("basic", "UNet2DConditionModel", "unets.unet_2d_condition", "attention")

_vae("kl", "", "", "vae")
_vae("wan", "Wan", "_wan", prefix="Wan", unpatchify="unpatchify")
_vae("qwen_image", "QwenImage", "_qwenimage", recipes="wan", prefix="QwenImage")
_vae(
    *("qwen_image21", "QwenImage21", "_qwenimage21"),
    recipes="wan",
    prefix="QwenImage21",
    unpatchify="_unpatchify",
)
_vae("minimax_h3", "MiniMaxH3", "_minimax_h3", video=True)
_vae("minimax_h3_image", "MiniMaxH3Image", "_minimax_h3_image", recipes="minimax_h3", video=False)
_vae("hunyuan_video", "HunyuanVideo", "_hunyuan_video")
_vae("hunyuan_video15", "HunyuanVideo15", "_hunyuanvideo15")
_vae("cogvideox", "CogVideoX", "_cogvideox")
_vae("ltx", "LTXVideo", "_ltx")
_vae("ltx2", "LTX2Video", "_ltx2")
_add(Kind.VAE, "dc", "AutoencoderDC", "diffusers.models.autoencoders.autoencoder_dc")

_text("qwen3", "Qwen3Model", recipes="decoder", prefix="Qwen3")
_text("qwen3_vl", "Qwen3VLTextModel", recipes="decoder", prefix="Qwen3VLText")
_text("qwen2_5_vl", "Qwen2_5_VLTextModel", recipes="decoder", prefix="Qwen2_5_VL")
_text("llama", "LlamaModel", recipes="decoder", prefix="Llama")
_text("mistral", "MistralModel", recipes="decoder", prefix="Mistral")
_text("smollm3", "SmolLM3Model", recipes="decoder", prefix="SmolLM3")
_text("gemma2", "Gemma2Model", recipes="decoder", prefix="Gemma2")
_text("gemma3", "Gemma3TextModel", recipes="decoder", prefix="Gemma3")
_text("clip", "CLIPTextModel")
_text("t5", "T5Stack", prefix="T5")
_text("umt5", "UMT5Stack")

_add(Kind.PROCESSOR, "pixels", "VaeImageProcessor", "diffusers.image_processor")
_add(Kind.LAYER, "lora", "", "peft.tuners.lora.layer")
_add(Kind.LAYER, "gguf", "", "diffusers.quantizers.gguf.utils")
_add(Kind.LAYER, "float8", "", "torchao.quantization.quantize_.workflows.float8.float8_tensor")
_add(Kind.LAYER, "casting", "", "diffusers.hooks.layerwise_casting")
