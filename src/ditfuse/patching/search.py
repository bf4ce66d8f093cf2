"""Finds the models in a pipeline or module, and the modules in a model that have recipes.

A family's recipes, and with them its library, are imported only once one of its classes is found.
"""

import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from ditfuse.patching.recipe import Recipe

DENOISERS = {
    "flux2": ("Flux2Transformer2DModel", "Flux2TransformerBlock", "Flux2SingleTransformerBlock"),
    "flux": ("FluxTransformer2DModel", "FluxTransformerBlock", "FluxSingleTransformerBlock"),
    "qwen_image": ("QwenImageTransformer2DModel", "QwenImageTransformerBlock"),
    "wan": ("WanTransformer3DModel", "WanTransformerBlock"),
    "z_image": ("ZImageTransformer2DModel", "ZImageTransformerBlock"),
    "sd3": ("SD3Transformer2DModel", "JointTransformerBlock", "SD3SingleTransformerBlock"),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        "HunyuanVideoTransformerBlock",
        "HunyuanVideoSingleTransformerBlock",
        "HunyuanVideoTokenReplaceTransformerBlock",
        "HunyuanVideoTokenReplaceSingleTransformerBlock",
    ),
    "ltx2": ("LTX2VideoTransformer3DModel", "LTX2VideoTransformerBlock"),
    "minimax_h3": (
        "MiniMaxH3Transformer3DModel",
        "MiniMaxH3TransformerBlock",
        "MiniMaxH3TokenRefinerBlock",
    ),
    "minimax_h3_image": (
        "MiniMaxH3ImageTransformer2DModel",
        "MiniMaxH3ImageTransformerBlock",
        "MiniMaxH3ImageTokenRefinerBlock",
    ),
    "qwen_image21": ("QwenImage21Transformer2DModel", "QwenImage21TransformerBlock"),
    "krea2": ("Krea2Transformer2DModel", "Krea2TransformerBlock", "Krea2TextFusionBlock"),
    "flux3": (
        "Flux3Transformer2DModel",
        "Flux3ModeTransformerBlock",
        "Flux3SingleTransformerBlock",
    ),
    "wan_vace": ("WanVACETransformer3DModel", "WanVACETransformerBlock"),
    "chroma": (
        "ChromaTransformer2DModel",
        "ChromaTransformerBlock",
        "ChromaSingleTransformerBlock",
    ),
    "hunyuan_video15": ("HunyuanVideo15Transformer3DModel", "HunyuanVideo15TransformerBlock"),
    "cosmos": ("CosmosTransformer3DModel", "CosmosTransformerBlock"),
    "z_image_control": ("ZImageControlNetModel", "ZImageControlTransformerBlock"),
    "basic": ("UNet2DConditionModel", "BasicTransformerBlock"),
}
FAMILIES = DENOISERS | {
    "vae.kl": ("AutoencoderKL", "Encoder", "Decoder"),
    "vae.wan": ("AutoencoderKLWan", "WanEncoder3d", "WanDecoder3d"),
    "vae.qwen_image": ("AutoencoderKLQwenImage", "QwenImageEncoder3d", "QwenImageDecoder3d"),
    "vae.qwen_image21": (
        "AutoencoderKLQwenImage21",
        "QwenImage21Encoder3d",
        "QwenImage21Decoder3d",
    ),
    "vae.minimax_h3": (
        "AutoencoderKLMiniMaxH3",
        "MiniMaxH3VideoEncoder3d",
        "MiniMaxH3VideoTransformerBlock",
    ),
    "vae.minimax_h3_image": (
        "AutoencoderKLMiniMaxH3Image",
        "MiniMaxH3ImageEncoder3d",
        "MiniMaxH3ImageTransformerBlock",
    ),
    "vae.hunyuan_video": (
        "AutoencoderKLHunyuanVideo",
        "HunyuanVideoEncoder3D",
        "HunyuanVideoDecoder3D",
    ),
    "vae.ltx2": (
        "AutoencoderKLLTX2Video",
        "LTX2VideoResnetBlock3d",
        "LTX2VideoCausalConv3d",
        "PerChannelRMSNorm",
    ),
    "text.qwen3": ("Qwen3Model", "Qwen3DecoderLayer", "Qwen3RMSNorm"),
    "text.qwen3_vl": ("Qwen3VLTextModel", "Qwen3VLTextDecoderLayer", "Qwen3VLTextRMSNorm"),
    "text.t5": ("T5Stack", "T5LayerNorm", "T5DenseGatedActDense"),
    "text.umt5": ("UMT5Stack", "UMT5LayerNorm", "UMT5DenseGatedActDense", "UMT5Attention"),
}
"""Each file in `ditfuse.models`, with the names of its model class and then of its blocks."""
PIXELS = "pixels"
"""The file with the recipe for a pipeline's image and video processors."""

LAYERS = {
    "linear.lora": "peft.tuners.lora.layer",
    "linear.gguf": "diffusers.quantizers.gguf.utils",
    "linear.float8": "torchao.quantization.quantize_.workflows.float8.float8_tensor",
    "linear.casting": "diffusers.hooks.layerwise_casting",
}
"""Each file with recipes for a kind of layer, and the module without which there can be none."""

_LIBRARIES = ("diffusers.", "transformers.")
_MODEL_BASES = ("ModelMixin", "PreTrainedModel")


@dataclass(frozen=True)
class Family:
    """The recipes of one architecture: `blocks` apply anywhere, and `parts` only inside those."""

    model: type
    blocks: Sequence["Recipe"]
    parts: Sequence["Recipe"]
    entries: Sequence[str] = ("forward",)
    """The model's methods that make one step."""
    dense_streams: bool = False
    """The model keeps its tokens transposed, but only hands them from block to block."""

    @property
    def recipes(self) -> list["Recipe"]:
        return [*self.blocks, *self.parts]


@functools.cache
def family_named(name: str) -> Family:
    """`family@module` names the copy of a family that another file holds."""
    own, _, elsewhere = name.partition("@")
    family = importlib.import_module(f"ditfuse.models.{own}").FAMILY
    if not elsewhere:
        return family
    from ditfuse.patching.copies import copy_of

    return copy_of(family, importlib.import_module(elsewhere))


def layer_recipes() -> list["Recipe"]:
    """Those for the libraries that something else has imported."""
    return [
        recipe
        for name, library in LAYERS.items()
        if sys.modules.get(library)
        for recipe in _layer_recipes_in(name)
    ]


@functools.cache
def _layer_recipes_in(name: str) -> Sequence["Recipe"]:
    return importlib.import_module(f"ditfuse.models.{name}").RECIPES


def _library_bases(module: object) -> list[type]:
    return [base for base in type(module).__mro__ if base.__module__.startswith(_LIBRARIES)]


def is_library_model(module: nn.Module) -> bool:
    return any(base.__name__ in _MODEL_BASES for base in _library_bases(module))


def _stands_alone(module: nn.Module) -> bool:
    """A UNet's transformers are library models too, but only ever run as parts of its step."""
    return is_library_model(module) and type(module).__name__ != "Transformer2DModel"


def _family_name(module: nn.Module) -> str | None:
    for base in _library_bases(module):
        for name in (name for name, classes in FAMILIES.items() if base.__name__ in classes):
            family = family_named(name)  # Other files have classes of the same name.
            if base is family.model or any(base is r.stock_class for r in family.blocks):
                return name
    cls: type = type(module)
    return _copied_family(cls)


@functools.lru_cache(1024)
def _copied_family(cls: type) -> str | None:
    """The family whose block it copies under the same name, if there is one."""
    for name, (_, *blocks) in DENOISERS.items():
        if cls.__name__ in blocks and vars(sys.modules[cls.__module__]).get(cls.__name__) is cls:
            from ditfuse.patching.copies import is_copy

            known = (recipe.stock_class for recipe in family_named(name).blocks)
            if any(c.__name__ == cls.__name__ and is_copy(cls, c) for c in known):
                return f"{name}@{cls.__module__}"
    return None


def _own_children(module: nn.Module, seen: set[nn.Module]) -> list[nn.Module]:
    """A model within a model is patched on its own. A child may also refer back to its parent."""
    seen.add(module)
    return [child for child in module.children() if not (child in seen or _stands_alone(child))]


def families_in(model: nn.Module) -> set[str]:
    modules, seen = [model], set[nn.Module]()
    for module in modules:
        modules += _own_children(module, seen)
    return set(filter(None, map(_family_name, modules)))


def models_in(target: object) -> list[nn.Module]:
    """For each known block, the nearest library model around it, or else the given part."""
    parts = (
        [target] if isinstance(target, nn.Module) else getattr(target, "components", {}).values()
    )
    candidates = [
        module
        for part in parts
        if isinstance(part, nn.Module)
        for module in part.modules()
        if module is part or _stands_alone(module)
    ]
    if found := [model for model in dict.fromkeys(candidates) if families_in(model)]:
        return found
    if getattr(target, "null_component_names", None):
        raise TypeError(
            f"{type(target).__name__} has not loaded its models. Call load_components() first."
        )
    raise TypeError(
        f"{type(target).__name__} holds no model that ditfuse knows. It knows the blocks of "
        f"{', '.join(names[0] for names in FAMILIES.values())}. For any other model, use "
        'torch.compile(model, backend="ditfuse").'
    )


def processors_in(target: object) -> list[Any]:
    """A pipeline's image and video processors, which are not among its components."""
    return [
        value
        for value in vars(target).values()
        if any(base.__name__ == "VaeImageProcessor" for base in _library_bases(value))
    ]


def matches(model: nn.Module, families: Sequence[Family]) -> Iterator[tuple[nn.Module, "Recipe"]]:
    """Each module with the recipe of its class, or else of its nearest base."""
    anywhere = {recipe.stock_class: recipe for family in families for recipe in family.blocks}
    inside = anywhere | {recipe.stock_class: recipe for f in families for recipe in f.parts}
    pending, seen = [(model, anywhere)], set[nn.Module]()
    for module, known in pending:
        recipe = next((known[base] for base in type(module).__mro__ if base in known), None)
        if recipe:
            yield module, recipe
        pending += [(child, inside if recipe else known) for child in _own_children(module, seen)]
