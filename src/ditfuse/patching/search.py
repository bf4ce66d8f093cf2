"""Finds the models in a pipeline or module, and the modules in a model that have recipes."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching import copies
from ditfuse.patching.family import TABLE, Family, Kind, Row
from ditfuse.patching.recipe import Recipe
from ditfuse.patching.skipping import class_of

_Function = TypeVar("_Function")
_LIBRARIES = ("diffusers.", "transformers.")
_MODEL_BASES = ("ModelMixin", "PreTrainedModel")
_by_class: Callable[[_Function], _Function] = functools.lru_cache(4096)  # type: ignore[assignment]
_DENOISES = re.compile(r"transformer|unet|denoiser|controlnet|prior$|dit$")


class Member(NamedTuple):
    """What a class is a model or block of."""

    kind: Kind
    family: Family


@functools.cache
def family_in(row: Row) -> Family:
    """A row whose file has none of its architecture's blocks holds copies of them."""
    family = row.load()
    if family.blocks and not any(own.stock_class.__module__ in row.files for own in family.blocks):
        return copies.copy_of(family, sys.modules[row.files[0]])
    return family


def layer_recipes() -> list[Recipe]:
    """Those for the libraries that something else has imported."""
    rows = (row for row in TABLE.values() if row.kind is Kind.LAYER and row.files[0] in sys.modules)
    return [recipe for row in rows for recipe in family_in(row).parts]


@_by_class
def is_library_model(cls: type) -> bool:
    return any(
        b.__name__ in _MODEL_BASES and b.__module__.startswith(_LIBRARIES) for b in cls.__mro__
    )


@_by_class
def _stands_alone(cls: type) -> bool:
    """A UNet's transformers are library models too, but only ever run as parts of its step."""
    return is_library_model(cls) and cls.__name__ != "Transformer2DModel"


@_by_class
def _listed(cls: type) -> Member | None:
    for base in cls.__mro__:
        for row in TABLE.values():
            if base.__module__ in row.files and row.kind is not Kind.LAYER:
                family = family_in(row)
                if base.__name__ == row.model or any(base is r.stock_class for r in family.blocks):
                    return Member(row.kind, family)
    return None


@functools.cache
def _all_denoisers() -> tuple[Family, ...]:
    found = []
    for row in TABLE.values():
        with contextlib.suppress(ImportError):  # An older diffusers lacks some, or there is none.
            found += [row.load()] if row.kind is Kind.DENOISER else []
    return tuple(found)


@_by_class
def _copied(cls: type, among: tuple[Family, ...]) -> Member | None:
    source = sys.modules.get(cls.__module__)
    if source and vars(source).get(cls.__name__) is cls:
        for family in among or _all_denoisers():
            if copies.is_copy(cls, family, source):
                return Member(Kind.DENOISER, copies.copy_of(family, source))
    return None


def members(classes: Iterable[type]) -> dict[type, Member]:
    """Those that are known, or copies of a block. Only a model with none is compared with all."""
    found = {cls: _listed(cls) for cls in classes}
    known = {member for member in found.values() if member}
    among = tuple(sorted((own.family for own in known if own.kind is Kind.DENOISER), key=id))
    for cls in found if among or not known else ():
        if not (found[cls] or cls.__module__.startswith(("torch.", "transformers.", "peft."))):
            found[cls] = _copied(cls, among)
    return {cls: member for cls, member in found.items() if member}


def own_modules(model: nn.Module, others: list[nn.Module] | None = None) -> list[nn.Module]:
    """A model within a model is patched on its own, so it goes to `others`. Links may go round."""
    found, seen = [model], {model, None}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                if not _stands_alone(type(child)):
                    found.append(child)  # type: ignore[arg-type]
                elif others is not None and child not in others:
                    others.append(child)  # type: ignore[arg-type]
    return found


def parts_of(target: Any) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        return {type(target).__name__: target}
    components = getattr(target, "components", {}).items()
    return {name: part for name, part in components if isinstance(part, nn.Module)}


def models_within(part: nn.Module) -> dict[nn.Module, set[Kind]]:
    """For each known block, the nearest library model around it, or else the part itself."""
    candidates, found = [part], {}
    for model in candidates:
        if known := members(set(map(class_of, own_modules(model, candidates)))):
            found[model] = {member.kind for member in known.values()}
    return found


def unknown(target: object) -> TypeError:
    name = type(target).__name__
    if getattr(target, "null_component_names", None):
        return TypeError(f"{name} has not loaded its models. Call load_components() first.")
    models = (row.model for row in TABLE.values() if row.kind not in (Kind.LAYER, Kind.PROCESSOR))
    return TypeError(
        f"{name} holds no model that ditfuse knows. It knows the blocks of {', '.join(models)}. "
        'For any other model, use torch.compile(model, backend="ditfuse").'
    )


class Found(NamedTuple):
    by_part: dict[str, dict[nn.Module, set[Kind]]]
    models: dict[nn.Module, set[Kind]]
    processors: dict[str, Any]
    """A pipeline's image and video processors, which are not among its components."""
    unknown_denoisers: list[nn.Module]


def denoisers_of(target: object) -> list[str]:
    """The names of the parts that run in each step. A model on its own is taken for one."""
    is_alone = isinstance(target, nn.Module)
    return [name for name in parts_of(target) if is_alone or _DENOISES.match(name)]


def search(target: object) -> Found:
    """Raises `TypeError` if it holds no known model, unless it is offloaded."""
    parts = parts_of(target)
    by_part = {name: models_within(part) for name, part in parts.items()}
    models = {model: kinds for found in by_part.values() for model, kinds in found.items()}
    if not (models or any(map(tenancy_of, parts.values()))):
        raise unknown(target)
    processors = {
        name: own
        for name, own in vars(target).items()
        if (member := _listed(type(own))) and member.kind is Kind.PROCESSOR
    }
    denoisers = [
        part for name, part in parts.items() if _DENOISES.match(name) and not by_part[name]
    ]
    return Found(by_part, models, processors, denoisers)


def matches(model: nn.Module, families: Iterable[Family]) -> Iterator[tuple[nn.Module, Recipe]]:
    """Each module with the recipe of its class, or else of its nearest base."""
    anywhere = {r.stock_class: r for family in families for r in (*family.blocks, *family.beside)}
    inside = anywhere | {recipe.stock_class: recipe for f in families for recipe in f.parts}

    @functools.cache
    def recipe_for(cls: type, within: bool) -> Recipe | None:
        known = inside if within else anywhere
        return next((known[base] for base in cls.__mro__ if base in known), None)

    pending, seen = [(model, False)], {model, None}
    for module, within in pending:
        if recipe := recipe_for(type(module), within):  # type: ignore[arg-type]
            yield module, recipe
        for child in module._modules.values():
            if child not in seen and not _stands_alone(type(child)):
                seen.add(child)
                pending.append((child, within or recipe is not None))  # type: ignore[arg-type]
