from types import ModuleType

from ditfuse.patching.family import TABLE, Family
from ditfuse.patching.search import family_in


def family_of(key: str, recipes: ModuleType) -> Family:
    """A row of the table. Whoever names its file of `recipes` is run when that file changes."""
    family = family_in(TABLE[key])
    assert recipes.__name__ in {recipe.fused.__module__ for recipe in family.recipes}
    return family
