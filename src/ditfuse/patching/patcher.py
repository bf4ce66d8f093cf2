"""`patch`, `unpatch` and `report`."""

from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from ditfuse.patching import forwards, search
from ditfuse.patching.forwards import MARK
from ditfuse.patching.state import Patch, unmark

Target = TypeVar("Target")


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
    """Makes the known parts of a pipeline or module run their glue as fused kernels.

    Those are denoisers, VAEs, text encoders, the LoRA and quantised layers in them, and the
    conversion to PIL. Each module keeps its class, processor, submodules and state dict, and a
    second call is harmless. `exact=False` keeps a kernel even where its bits differ from this
    PyTorch's. Returns its argument, and raises `TypeError` if that holds no known block.
    """
    for model in search.models_in(pipeline_or_model):
        state = vars(model).get(MARK) or Patch()
        state.exact, state.outline = exact, 0
        state.refresh(model)
    for processor in search.processors_in(pipeline_or_model):
        state = vars(processor).get(MARK) or Patch(families=(search.PIXELS,))
        state.exact = exact
        state.attach(processor)
    return pipeline_or_model


def unpatch(pipeline_or_model: Target) -> Target:
    """Undoes `patch`, leaving all hooks in place. Returns its argument."""
    for model in search.models_in(pipeline_or_model):
        unmark(model)
    for processor in search.processors_in(pipeline_or_model):
        if state := vars(processor).get(MARK):
            state.detach(processor)
    return pipeline_or_model


def report(pipeline_or_model: object) -> Report:
    """What has run fused since `patch`, what has not, and why. Print it."""
    models, reasons = search.models_in(pipeline_or_model), Counter[str]()
    parts = [*models, *search.processors_in(pipeline_or_model)]
    states = {vars(part)[MARK] for part in parts if MARK in vars(part)}  # Shallow copies share one.
    for state in states:
        reasons.update(state.tally.reasons)
    for model in models:
        if state := vars(model).get(MARK):
            state.adopt(model)
            reasons.update(_modules_left_out(model, state))
        elif not states or search.families_in(model) & search.DENOISERS.keys():
            # One who has patched only the denoiser has left the other parts alone on purpose.
            reasons[f"{type(model).__name__}: it is not patched"] += 1
    return Report(sum(state.tally.fused for state in states), dict(reasons.most_common()))


def _modules_left_out(model: nn.Module, state: Patch) -> list[str]:
    reasons = []
    for module, recipe in search.matches(model, state.loaded_families()):
        name = type(module).__name__
        if type(module) is not recipe.stock_class:
            reasons.append(f"{name}: it is a subclass, whose forward a recipe cannot know")
        elif recipe.method == "forward" and not forwards.reaches_ours(module):
            reasons.append(f"{name}: other code has replaced its forward")
    for module in model.modules():
        is_adapter = type(module).__module__.startswith("peft.") and hasattr(module, "base_layer")
        if is_adapter and not forwards.is_ours(type(module).forward):
            reasons.append(f"{type(module).__name__}: it is a kind of adapter that has no recipe")
    return reasons
