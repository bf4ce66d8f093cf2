"""`Patch`, which the patched modules of one model share: its options, and its counts."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ditfuse.patching import forwards, search, steps
from ditfuse.patching.forwards import MARK
from ditfuse.patching.skipping import has_torch_hooks
from ditfuse.runtime.tally import Tally

if TYPE_CHECKING:  # It loads PyTorch's compiler.
    from ditfuse.patching.recipe import Recipe

_live: "weakref.WeakSet[Patch]" = weakref.WeakSet()
_models: "weakref.WeakKeyDictionary[Patch, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Patch:
    """Pickles name this class, and through it only families and the model's own class."""

    exact: bool = True
    tally: Tally = field(default_factory=Tally)
    families: tuple[str, ...] = ()
    model_class: type | None = None
    """The library model whose entry methods are intercepted, if the blocks are in one."""
    dense_streams: bool = False
    """Whether a transposed stream may be made contiguous, because no hook can see that."""
    warned: bool = False
    outline: int = 0
    """`_outline` of the model when its modules were last marked, or 0 if one has changed since."""
    hooks_made: int = -1
    """How many hooks the process had made when the model was last found to have none."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, outline=0, hooks_made=-1)
        self._intercept()

    def refresh(self, model: nn.Module) -> None:
        """Brings the patch up to date with its model. It runs before each step, so it is quick."""
        if _outline(model) != self.outline:
            self.adopt(model)
            self.outline, self.hooks_made = _outline(model), -1
        else:
            self._intercept()  # Other code may have assigned to a class's forward since.
        transposes = any(f.dense_streams and f.model is type(model) for f in self.loaded_families())
        if transposes and self.hooks_made != RemovableHandle.next_id:
            self.dense_streams = not any(map(has_torch_hooks, model.modules()))
            self.hooks_made = RemovableHandle.next_id if self.dense_streams else -1

    def adopt(self, model: nn.Module) -> None:
        """Marks the model, and each module in it that has a recipe."""
        self.families = tuple(sorted({*self.families, *search.families_in(model)}))
        if search.is_library_model(model):
            self.model_class = type(model)
        self._intercept()
        self.mark(model)
        _models[self] = weakref.ref(model)
        for module, recipe in search.matches(model, self.loaded_families()):
            if type(module) is recipe.stock_class:
                recipe.outdated()  # Warns now, rather than in the middle of a step.
                self.mark(module)
        for module in model.modules():
            forwards.rebind(module)

    def mark(self, module: nn.Module) -> None:
        vars(module)[MARK] = self
        forwards.rebind(module)

    def attach(self, processor: Any) -> None:
        """Patches an image or video processor, which has no modules."""
        self._intercept()
        vars(processor)[MARK] = self

    def detach(self, processor: Any) -> None:
        del vars(processor)[MARK]
        _live.discard(self)
        _restore_unneeded_classes()

    def remove(self, model: nn.Module) -> None:
        """Unmarks the model, and restores the classes that no other patch needs."""
        if self.model_class in (None, type(model)):  # Otherwise this is only a part of its model.
            _live.discard(self)
        _restore_unneeded_classes()
        for module in model.modules():
            if vars(module).get(MARK) is self:
                del vars(module)[MARK]
            forwards.rebind(module)

    def model(self) -> nn.Module | None:
        """The model that it last adopted, if that is still there."""
        return _models[self]() if self in _models else None

    def loaded_families(self) -> list[search.Family]:
        return [search.family_named(name) for name in self.families]

    def _entries(self) -> list[tuple[type, str]]:
        """Each entry method, with the class that defines it."""
        bases = self.model_class.__mro__ if self.model_class else ()
        entries = []
        for name in {name for family in self.loaded_families() for name in family.entries}:
            owner = next((base for base in bases if name in vars(base)), nn.Module)
            if owner is not nn.Module:
                entries.append((owner, name))
        return entries

    def _recipes(self) -> list["Recipe"]:
        own = [recipe for family in self.loaded_families() for recipe in family.recipes]
        return own + search.layer_recipes()

    def _classes(self) -> set[type]:
        return {recipe.owner for recipe in self._recipes()} | {
            owner for owner, _ in self._entries()
        }

    def _intercept(self) -> None:
        _live.add(self)
        _watch_assignments()
        for recipe in self._recipes():
            recipe.intercept()
        for owner, name in self._entries():
            forwards.intercept(owner, name, steps.entry)


def unmark(model: nn.Module) -> None:
    """Removes the patches of a model and of its parts. What it shares with others stays theirs."""
    modules = set(model.modules())
    marked = {vars(module)[MARK] for module in modules if MARK in vars(module)}
    own = vars(model).get(MARK)
    removed = {
        state for state in marked if own in (None, state) or state.model() in (None, *modules)
    }
    for state in removed:
        state.remove(model)
    for state in _live - removed:
        other = state.model()
        if other is not None and MARK in vars(other) and not modules.isdisjoint(other.modules()):
            state.adopt(other)


def _restore_unneeded_classes() -> None:
    forwards.restore_all_but({cls for patch in _live for cls in patch._classes()})


def _outline(model: nn.Module) -> int:
    """A hash of the model's modules, down to the marked blocks in its lists.

    It also changes when a library of layers is first imported.
    Walking the insides of those blocks too would cost a short step several percent.
    """
    found, opened = [model], {model}
    for parent in found:
        listed = isinstance(parent, nn.ModuleList)
        for child in parent._modules.values():
            if child is not None and child not in opened:
                opened.add(child)
                if not (listed and MARK in child.__dict__):
                    found.append(child)
    return hash((len(search.layer_recipes()), frozenset(map(id, opened))))


@functools.cache
def _watch_assignments() -> None:
    """Has PyTorch say when a module inside a block is replaced, which the outline cannot show."""

    def assigned(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        state = vars(parent).get(MARK)
        if state is not None and type(parent) is not state.model_class:
            state.outline = 0

    nn.modules.module.register_module_module_registration_hook(assigned)
