"""Lets a class that is a copy of a known one use its recipe. diffusers has many such copies."""

from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, ModuleType

import torch

from ditfuse.patching.fingerprint import UNREADABLE, fingerprint, fingerprint_of
from ditfuse.patching.recipe import Recipe
from ditfuse.patching.search import Family


def _helpers(original: ModuleType, source: ModuleType) -> list[str]:
    """The functions of both files. A recipe calls the original's, so they must be the same."""
    return [
        name
        for name, value in vars(original).items()
        if isinstance(value, FunctionType)
        and value.__module__.startswith("diffusers.models.")
        and name in vars(source)
    ]


def _copied(recipe: Recipe, source: ModuleType, rename: Callable[[str], str]) -> Recipe | None:
    """The recipe for the copy in `source`, or None if its class or processors are not there."""
    name, processors = rename(recipe.stock_class.__name__), [*map(rename, recipe.processor_names)]
    if not all(hasattr(source, own) for own in (name, *processors)):
        return None
    if all(
        getattr(source, rename(n)) is getattr(recipe.source, n)
        for n in (recipe.stock_class.__name__, *recipe.processor_names)
    ):
        return recipe
    helpers = _helpers(recipe.source, source)
    copy = Recipe(
        source,
        name,
        reviewed=fingerprint_of(recipe.source, [*recipe.names, *helpers]),
        restates=[*map(rename, recipe.restates), *helpers],
        processors=processors,
        method=recipe.method,
    )
    own = copy.outdated
    copy.outdated = torch.compiler.assume_constant_result(lambda: recipe.outdated() or own())
    return copy(recipe.fused)


def copy_of(family: Family, source: ModuleType, rename: Callable[[str], str] = str) -> Family:
    """The family with recipes for the copies in `source`, whose names `rename` gives."""
    home = family.blocks[0].source

    def copies(recipes: list[Recipe]) -> list[Recipe]:
        found = (_copied(r, source, rename) if r.source is home else r for r in recipes)
        return [recipe for recipe in found if recipe]

    return replace(family, blocks=copies([*family.blocks]), parts=copies([*family.parts]))


def is_copy(cls: type, original: type) -> bool:
    """Whether their forwards are the same code."""
    own, known = (fingerprint([getattr(c, "forward", None)]) for c in (cls, original))
    return own == known != UNREADABLE
