"""`report`: what has run fused, what has not, and which parts and modules are left as stock."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ditfuse.patching import forwards, search
from ditfuse.patching.forwards import GRAPHS, MARK
from ditfuse.patching.state import Patch
from ditfuse.runtime.tally import Tally

_OWN_MODEL = "only a model of diffusers or transformers has steps to replay"


@dataclass(frozen=True)
class Report:
    """What has happened since `patch`. Print it."""

    fused: int
    """The calls that ran as kernels."""
    reasons: dict[str, int]
    """Each cause for which PyTorch ran, with its count: of calls, or of `unpatched` modules."""
    unpatched: dict[str, int] = field(default_factory=dict)
    """Those of the reasons that count modules."""
    parts: dict[str, str] = field(default_factory=dict)
    """Each part of the pipeline by name, and how it has run."""
    replayed: int = 0
    """The steps that were replayed as CUDA graphs."""
    unreplayed: dict[str, int] = field(default_factory=dict)
    """The steps that `graphs=True` could not replay, by cause."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report(**state)))  # An earlier release stored fewer fields.

    @property
    def fallback(self) -> int:
        """The calls in which PyTorch did some or all of the work."""
        return sum(self.reasons.values()) - sum(self.unpatched.values())

    def __str__(self) -> str:
        calls = Tally(self.fused, Counter(self.reasons) - Counter(self.unpatched))
        lines = [str(calls)]
        if not self.fused and not self.reasons:
            lines.append(
                "  Nothing has run yet, or only inside a torch.compile of the whole model."
            )
        if len(self.parts) > 1 or self.replayed:
            lines += ["Parts", *(f"  {name}: {status}" for name, status in self.parts.items())]
        sections = {"Steps not replayed": self.unreplayed, "Modules left as stock": self.unpatched}
        for title, counts in sections.items():
            if counts:
                lines += [title, *(f"  {count} × {reason}" for reason, count in counts.items())]
        return "\n".join(lines)


def report(pipeline_or_model: object) -> Report:
    """What has run fused since `patch`, what has not, and why. Print it."""
    models = search.models_in(pipeline_or_model)
    known = [*models, *search.processors_in(pipeline_or_model)]
    unpatched, unreplayed = Counter[str](), Counter[str]()
    calls = _calls_of(known)
    for model in models:
        if state := vars(model).get(MARK):
            unpatched.update(_modules_left_out(model, state))
        elif calls is None or search.families_in(model) & search.DENOISERS.keys():
            # One who has patched only the denoiser has left the other parts alone on purpose.
            unpatched[f"{type(model).__name__}: it is not patched"] += 1
        if graphs := vars(model).get(GRAPHS):
            reasons = graphs.reasons if search.is_library_model(model) else {_OWN_MODEL: 1}
            unreplayed.update({f"{type(model).__name__}: {r}": n for r, n in reasons.items()})
    calls = calls or Tally()
    return Report(
        calls.fused,
        dict((calls.reasons + unpatched).most_common()),
        dict(unpatched),
        {name: _status(part, known) for name, part in _parts(pipeline_or_model, known)},
        _replays_of(models),
        dict(unreplayed),
    )


def _calls_of(parts: list[Any]) -> Tally | None:
    """None if none of them is patched."""
    states = {vars(part)[MARK] for part in parts if MARK in vars(part)}  # Shallow copies share one.
    total = Tally()
    for state in states:
        total.add(state.tally)
    return total if states else None


def _replays_of(parts: list[Any]) -> int:
    return sum(vars(part)[GRAPHS].replayed for part in parts if GRAPHS in vars(part))


def _parts(target: Any, known: list[Any]) -> Iterator[tuple[str, Any]]:
    """A pipeline's modules and processors. Its tokenizers and scheduler have nothing to fuse."""
    if isinstance(target, nn.Module):
        yield type(target).__name__, target
        return
    for name, part in (vars(target) | target.components).items():
        if isinstance(part, nn.Module) or any(part is other for other in known):
            yield name, part


def _status(part: Any, known: list[Any]) -> str:
    inside = set(part.modules()) if isinstance(part, nn.Module) else {part}
    own, kind = [other for other in known if other in inside], type(part).__name__
    if not own:
        return f"{kind}, skipped, because no recipe knows it"
    if (calls := _calls_of(own)) is None:
        return f"{kind}, not patched"
    replays = f", {count} steps replayed" if (count := _replays_of(own)) else ""
    return f"{kind}, {calls.fused} fused calls, {calls.fallback} fallbacks{replays}"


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
