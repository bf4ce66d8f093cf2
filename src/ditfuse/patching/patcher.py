"""`patch`, `unpatch` and `report`. diffusers is imported only once a model of its is found."""

import importlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from ditfuse.patching import forwards
from ditfuse.patching.forwards import PatchState

Target = TypeVar("Target")

FAMILIES = {
    "Flux2Transformer2DModel": "flux2",
    "FluxTransformer2DModel": "flux",
    "QwenImageTransformer2DModel": "qwen_image",
    "WanTransformer3DModel": "wan",
    "ZImageTransformer2DModel": "z_image",
    "SD3Transformer2DModel": "sd3",
    "HunyuanVideoTransformer3DModel": "hunyuan_video",
    "LTX2VideoTransformer3DModel": "ltx2",
}
"""diffusers' model classes, and the module of this package that holds the recipes of each."""

_STATE = "_ditfuse_state"


@dataclass(frozen=True)
class Report:
    """Calls since `patch`: `fused` ran as kernels, and `reasons` counts the others by cause."""

    fused: int
    reasons: dict[str, int]

    @property
    def fallback(self) -> int:
        return sum(self.reasons.values())

    def __str__(self) -> str:
        lines = [f"ditfuse: {self.fused} fused calls, {self.fallback} fallbacks"]
        lines += [f"  {count} × {reason}" for reason, count in self.reasons.items()]
        if not self.fused and not self.reasons:
            lines.append(
                "  Nothing has run yet, or only inside a torch.compile of the whole model."
            )
        return "\n".join(lines)


def patch(pipeline_or_model: Target, *, exact: bool = True) -> Target:
    """Makes a diffusers model, or each transformer of a pipeline, run its glue as fused kernels.

    Classes, processors, submodules and the state dict stay as they are, and a second call is
    harmless. `exact=False` keeps a kernel even where its bits differ from this PyTorch's. Returns
    its argument, and raises `TypeError` if that holds no known model.
    """
    for model, family in _models(pipeline_or_model):
        state = vars(model).setdefault(_STATE, PatchState())
        state.exact = exact
        forwards.install(model, forwards.counted, state)
        for module, recipe in family.recipes_for(model):
            if type(module) is recipe.stock_class:
                recipe.outdated()  # Warns now, rather than in the middle of a step.
                forwards.install(module, recipe.forward, state)
    return pipeline_or_model


def unpatch(pipeline_or_model: Target) -> Target:
    """Undoes `patch`, leaving all hooks in place. Returns its argument."""
    for model, _ in _models(pipeline_or_model):
        state = vars(model).pop(_STATE, None)
        if state:
            state.active = False  # For any forward that someone else has wrapped since.
            for module in model.modules():
                forwards.remove(module)
    return pipeline_or_model


def report(pipeline_or_model: object) -> Report:
    """What has run fused since `patch`, what has not, and why. Print it."""
    fused, reasons = 0, Counter[str]()
    for model, family in _models(pipeline_or_model):
        state = vars(model).get(_STATE)
        if state is None:
            reasons[f"{type(model).__name__}: it is not patched"] += 1
            continue
        fused += state.fused
        reasons.update(state.reasons)
        for module, recipe in family.recipes_for(model):
            name = type(module).__name__
            if type(module) is not recipe.stock_class:
                reasons[f"{name}: it is a subclass, whose forward a recipe cannot know"] += 1
            elif not forwards.is_installed(module):
                reasons[f"{name}: other code has replaced it or its forward"] += 1
    return Report(fused, dict(reasons.most_common()))


def _models(target: object) -> list[tuple[nn.Module, Any]]:
    """The known models in a module or pipeline, each with its family."""
    parts = (
        [target] if isinstance(target, nn.Module) else getattr(target, "components", {}).values()
    )
    modules = (module for part in parts if isinstance(part, nn.Module) for module in part.modules())
    found = {module: name for module in modules for name in _family_names(module)}
    if not found:
        raise TypeError(
            f"{type(target).__name__} holds no model that ditfuse knows. "
            f"It knows diffusers' {', '.join(FAMILIES)}."
        )
    return [
        (model, importlib.import_module(f"ditfuse.models.{name}").FAMILY)
        for model, name in found.items()
    ]


def _family_names(module: nn.Module) -> Iterator[str]:
    for base in type(module).__mro__:
        if base.__name__ in FAMILIES and base.__module__.startswith("diffusers."):
            yield FAMILIES[base.__name__]
