"""`report`: what has run fused, what has not, and which parts and modules are left as stock."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ditfuse.offloading.plan import in_gib
from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching import forwards, search
from ditfuse.patching.family import Kind
from ditfuse.patching.forwards import GRAPHS, MARK
from ditfuse.patching.patch import Patch
from ditfuse.patching.skipping import class_of
from ditfuse.runtime.step import log
from ditfuse.runtime.tally import Tally

_UNKNOWN = 'no recipe knows this denoiser; use torch.compile(model, backend="ditfuse")'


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
    """The steps and blocks that `graphs=True` could not replay, by cause."""
    offloaded: dict[str, str] = field(default_factory=dict)
    """Under `offload`, the plan of each part's latest call."""
    budget: int | None = None
    """The bytes of GPU memory that `offload` works within."""
    replayed_blocks: int = 0
    """The calls of blocks and of a VAE's tiles that were replayed on their own."""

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
                "  Nothing has run yet that is large enough for a kernel, "
                "or only inside a torch.compile of the whole model."
            )
        if len(self.parts) > 1 or self.replayed or self.replayed_blocks:
            lines += ["Parts", *(f"  {name}: {status}" for name, status in self.parts.items())]
        if self.budget is not None:
            plans = (f"  {name}: {plan}" for name, plan in self.offloaded.items())
            lines += [f"Offloaded within {in_gib(self.budget)}", *plans]
        sections = {"Not replayed": self.unreplayed, "Modules left as stock": self.unpatched}
        for title, counts in sections.items():
            if counts:
                lines += [title, *(f"  {count} × {reason}" for reason, count in counts.items())]
        return "\n".join(lines)


def report(pipeline_or_model: object, *, reset: bool = False) -> Report:
    """What has run fused since `patch`, what has not, and why. Print it.

    With `reset`, the counts then start anew. It changes nothing else.
    """
    found = search.search(pipeline_or_model)
    known = [*found.models, *found.processors.values()]
    unpatched, unreplayed = Counter[str](), Counter[str]()
    calls = _calls_of(known)
    for model in found.unknown_denoisers:
        unpatched[f"{type(model).__name__}: {_UNKNOWN}"] += 1
    for model, kinds in found.models.items():
        name = type(model).__name__
        if patch := vars(model).get(MARK):
            unpatched.update(_modules_left_out(model, patch))
        elif calls is None or Kind.DENOISER in kinds:
            # One who has patched only the denoiser has left the other parts alone on purpose.
            unpatched[f"{name}: it is not patched"] += 1
        unreplayed.update({f"{name}: {cause}": n for cause, n in _unreplayed(model).items()})
    for cause in (*unpatched, *unreplayed):
        log.debug("%s", cause)
    calls = calls or Tally()
    parts = search.parts_of(pipeline_or_model)
    statuses = {name: _status(part, [*found.by_part[name]]) for name, part in parts.items()}
    statuses |= {name: _status(own, [own]) for name, own in found.processors.items()}
    reasons = dict((calls.reasons + unpatched).most_common())
    tenancies = {name: held for name, part in parts.items() if (held := tenancy_of(part))}
    steps, blocks = _replays_of(known)
    result = Report(
        *(calls.fused, reasons, dict(unpatched), statuses, steps, dict(unreplayed)),
        replayed_blocks=blocks,
        offloaded={name: own.tenant.plan for name, own in tenancies.items()},
        budget=next((own.budget.nbytes for own in tenancies.values()), None),
    )
    for own in map(vars, known if reset else ()):
        if MARK in own:
            own[MARK].tally = Tally()
        if GRAPHS in own:
            own[GRAPHS].replayed = own[GRAPHS].replayed_blocks = 0
            own[GRAPHS].reasons = Counter()
    return result


def _calls_of(parts: list[Any]) -> Tally | None:
    """None if none of them is patched."""
    # Shallow copies share one.
    patches = {vars(part)[MARK] for part in parts if MARK in vars(part)}
    total = Tally()
    for patch in patches:
        total.add(patch.tally)
    return total if patches else None


def _replays_of(parts: list[Any]) -> tuple[int, int]:
    """Of steps, and of blocks."""
    found = [vars(part)[GRAPHS] for part in parts if GRAPHS in vars(part)]
    return sum(own.replayed for own in found), sum(own.replayed_blocks for own in found)


def _unreplayed(model: nn.Module) -> dict[str, int]:
    graphs = vars(model).get(GRAPHS)
    if graphs is None:
        return {}
    if graphs.whole or vars(model)[MARK].decodes:
        return graphs.reasons
    if not search.is_library_model(type(model)):
        return {"only a model of diffusers or transformers has whole steps": 1, **graphs.reasons}
    if not forwards.reaches_ours(model):
        return {"other code has wrapped its forward": 1, **graphs.reasons}
    return graphs.reasons


def _status(part: Any, known: list[Any]) -> str:
    kind = type(part).__name__
    if not known:
        return f"{kind}, skipped, because no recipe knows it"
    if (calls := _calls_of(known)) is None:
        return f"{kind}, not patched"
    counts = zip(_replays_of(known), ("steps", "blocks"))
    replays = "".join(f", {count} {name} replayed" for count, name in counts if count)
    return f"{kind}, {calls.fused} fused calls, {calls.fallback} fallbacks{replays}"


def _modules_left_out(model: nn.Module, patch: Patch) -> list[str]:
    reasons = []
    for module, recipe in search.matches(model, patch.families):
        name, is_wrapped = type(module).__name__, "forward" in vars(module) and MARK in vars(module)
        if class_of(module) is not recipe.stock_class:
            reasons.append(f"{name}: it is a subclass, whose forward a recipe cannot know")
        elif is_wrapped and recipe.method == "forward" and not forwards.reaches_ours(module):
            reasons.append(f"{name}: other code has replaced its forward")
    adapters = (own for own in search.own_modules(model) if "base_layer" in own._modules)
    for cls in map(type, adapters):
        if cls.__module__.startswith("peft.") and not _has_recipe(cls):
            reasons.append(f"{cls.__name__}: it is a kind of adapter that has no recipe")
    return reasons


@functools.cache
def _has_recipe(adapter: Any) -> bool:
    known = (
        forwards.stock_of(own.owner.forward)
        for own in search.layer_recipes()
        if own.method == "forward"
    )
    return forwards.stock_of(adapter.forward) in known
