"""Lets a class that is a copy of a known one use its recipe. diffusers has many such copies."""

import functools
from types import FunctionType, ModuleType
from typing import Any

from ditfuse.patching.family import Family
from ditfuse.patching.fingerprint import fingerprint_of, named, tokens_of
from ditfuse.patching.recipe import Recipe

_ORIGINALS: dict[type, type] = {}


def name_of(module: object) -> str:
    """The name of its class, or of the class which that is a copy of."""
    return _ORIGINALS.get(module.__class__, module.__class__).__name__


def _renames(a: Any, home: ModuleType, b: Any, source: ModuleType) -> dict[str, str] | None:
    """The classes that b names in the place of a's, if it is otherwise the same code."""
    own, other = tokens_of(a), tokens_of(b)
    if own is None or other is None or len(own) != len(other):
        return None
    changes = {old: new for old, new in zip(own, other) if old != new}
    classes = [*map(vars(home).get, changes), *map(vars(source).get, changes.values())]
    return changes if all(isinstance(cls, type) for cls in classes) else None


def _copies_of(name: str, method: str, home: ModuleType, source: ModuleType) -> list[str]:
    """Those with that method's code. Else its namesake, which is then reported to differ."""
    original = getattr(getattr(home, name, None), method, None)
    same = [
        own
        for own, cls in vars(source).items()
        if original and isinstance(cls, type)
        if _renames(original, home, getattr(cls, method, None), source) is not None
    ]
    return [name] if name in same or (not same and hasattr(source, name)) else same


def _copied(recipe: Recipe, source: ModuleType, name: str) -> Recipe | None:
    home, original = recipe.source, recipe.stock_class.__name__
    renames = {original: name}
    for processor in recipe.processors:
        if found := _copies_of(processor, "__call__", home, source):
            renames[processor] = found[0]
    processors = [renames[own] for own in recipe.processors if own in renames]
    if recipe.processors and not processors:
        return None
    classes = {getattr(source, new): getattr(home, old) for old, new in renames.items()}
    if all(copy is known for copy, known in classes.items()):
        return recipe
    _ORIGINALS.update(classes)

    def renamed(path: str) -> str:
        owner, dot, rest = path.partition(".")
        return renames.get(owner, owner) + dot + rest

    # A recipe calls the functions of the original's file, so those of both must be the same.
    helpers = [
        own
        for own, value in vars(home).items()
        if isinstance(value, FunctionType) and value.__module__.startswith("diffusers.models.")
        if own in vars(source)
    ]
    calls = [f"{own}.__call__" for own in recipe.processors if own in renames]
    paths, same = [recipe.names[0], *calls, *recipe.restates, *helpers], True
    for path in paths:
        changes = _renames(named(home, path), home, named(source, renamed(path)), source)
        renames, same = (changes or {}) | renames, same and changes is not None
    copy = Recipe(
        source,
        name,
        reviewed=fingerprint_of(source, [*map(renamed, paths)]) if same else "",
        restates=[*map(renamed, recipe.restates), *helpers],
        processors=processors,
        method=recipe.method,
        original=recipe,
    )
    return copy(recipe.fused)


@functools.cache
def copy_of(family: Family, source: ModuleType) -> Family:
    """The family with recipes for the copies in `source`, whatever their names."""
    home = family.blocks[0].source

    def copies(recipe: Recipe) -> list[Recipe | None]:
        if recipe.source is not home:
            return [recipe]
        names = _copies_of(recipe.stock_class.__name__, recipe.method, home, source)
        return [_copied(recipe, source, name) for name in names]

    groups = family.blocks, family.parts, family.beside
    blocks, parts, beside = ([c for own in group for c in copies(own) if c] for group in groups)
    return Family(blocks, parts, beside)


def is_copy(cls: type, family: Family, source: ModuleType) -> bool:
    """Whether its forward is the code of one of the family's blocks."""
    forward = getattr(cls, "forward", None)
    found = (_renames(b.stock_class.forward, b.source, forward, source) for b in family.blocks)
    return any(changes is not None for changes in found)
