"""`Patch`, which the patched modules of one model share: its options, and its counts."""

import functools
import re
import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ditfuse.patching import checkpoint, forwards, model_offload, search, steps
from ditfuse.patching.family import Family, Kind
from ditfuse.patching.forwards import MARK
from ditfuse.patching.outline import Outline
from ditfuse.patching.recipe import Recipe
from ditfuse.patching.record import RECORD
from ditfuse.patching.skipping import REVIEWED, class_of, has_torch_hooks
from ditfuse.runtime.guards import dict_version
from ditfuse.runtime.tally import Tally

_live: "weakref.WeakSet[Patch]" = weakref.WeakSet()


class Patch:
    def __init__(
        self, exact: bool = True, tally: Tally | None = None, warned: bool = False
    ) -> None:
        self.exact, self.tally, self.warned = exact, tally or Tally(), warned
        self.members: dict[type, search.Member] = {}
        """The classes by which the model's families were found."""
        self.model_class: type | None = None
        """The library model whose entry methods are intercepted, if the blocks are in one."""
        self.model: Callable[[], nn.Module | None] = lambda: None
        """The model that it last adopted, if that is still there."""
        self.dense_streams = False
        """Whether a transposed stream may be made contiguous, because no other code sees it."""
        self.outline: Outline | None = None
        """That of the model when its modules were last marked, unless one has changed."""
        self._layers = 0
        """How many recipes for layers there were then. More come as libraries are imported."""
        self._intercepted: tuple[list[tuple[Any, str]], object] = [], None
        """The places of the methods that it needs, and `_interception` when it saw to them."""
        self._hooks_made = -1
        """How many hooks the process had made when the model was last found to have none."""

    @property
    def classes(self) -> list[type]:
        return [*dict.fromkeys(filter(None, [self.model_class, *self.members]))]

    @property
    def families(self) -> list[Family]:
        return [*dict.fromkeys(member.family for member in self.members.values())]

    @property
    def trains(self) -> bool:
        """Whether its recipes have stock's gradients too."""
        return all(member.kind is Kind.DENOISER for member in self.members.values())

    @property
    def decodes(self) -> bool:
        return any(member.kind is Kind.VAE for member in self.members.values())

    def for_classes(self, classes: Collection[type]) -> "Patch":
        """Serves the families of those classes too. A library model among them is the model's."""
        self.members |= search.members(classes)
        self.model_class = next(filter(search.is_library_model, classes), self.model_class)
        self._intercept()
        return self

    def refresh(self, model: nn.Module) -> None:
        """Brings the patch up to date with its model. It runs before each step, so it is quick."""
        # Other code may have assigned to a class's forward since, or imported a library.
        is_as_left = self._interception(self._intercepted[0]) == self._intercepted[1]
        is_same = self.outline is not None and self.outline.fits(model)
        if not (is_same and (is_as_left or len(search.layer_recipes()) == self._layers)):
            self.adopt(model)
            self.outline, self._hooks_made = Outline(model), -1
            self._layers = len(search.layer_recipes())
        elif not is_as_left:
            self._intercept()
        transposing = [own for own in self.families if own.dense_streams is class_of(model)]
        if transposing and self._hooks_made != RemovableHandle.next_id:
            self.dense_streams = _hides_its_stream(model, transposing[0].stream_readers)
            self._hooks_made = RemovableHandle.next_id if self.dense_streams else -1

    def adopt(self, model: nn.Module) -> None:
        """Marks the model, and each module in it that has a recipe."""
        classes = dict.fromkeys(map(class_of, search.own_modules(model)))
        self.members |= search.members(classes)
        self.for_classes([class_of(model)] * search.is_library_model(type(model)))
        self.mark(model)
        self.model = weakref.ref(model)
        for module, recipe in search.matches(model, self.families):
            if class_of(module) is recipe.stock_class:
                recipe.outdated()  # Warns now, rather than in the middle of a step.
                self.mark(module)
        for cls in classes.keys() & REVIEWED.keys():
            if cls.__module__.startswith("torch."):
                REVIEWED[cls].outdated()
        for module in model.modules():
            forwards.rebind(module)

    def mark(self, module: nn.Module) -> None:
        vars(module)[MARK] = self
        forwards.rebind(module)

    def attach(self, processor: Any) -> None:
        """Patches an image or video processor, which has no modules."""
        vars(processor)[MARK] = self.for_classes([type(processor)])

    def detach(self, processor: Any) -> None:
        del vars(processor)[MARK]
        _live.discard(self)
        _restore_unneeded_classes()

    def remove(self, model: nn.Module) -> None:
        """Unmarks the model, and restores the classes that no other patch needs."""
        # Otherwise this is only a part of its model.
        if self.model_class in (None, class_of(model)):
            _live.discard(self)
        _restore_unneeded_classes()
        self.outline = None
        for module in model.modules():
            checkpoint.give_back(module)
            if vars(module).get(MARK) is self:
                del vars(module)[MARK]
            vars(module).pop(RECORD, None)
            forwards.rebind(module)

    def _entries(self) -> list[tuple[type, str]]:
        """Each method of the model that makes one step, with the class that defines it."""
        kinds = {member.kind for member in self.members.values()}
        names = ["encode", "decode"] * (Kind.VAE in kinds) + ["forward"] * bool(kinds - {Kind.VAE})
        bases = self.model_class.__mro__ if self.model_class else ()
        owners = (next((base for base in bases if name in vars(base)), nn.Module) for name in names)
        return [(owner, name) for owner, name in zip(owners, names) if owner is not nn.Module]

    def _methods(self) -> list[tuple[type, str, forwards.Wrap]]:
        """Those that are intercepted beside the recipes'."""
        return [*((*entry, steps.entry) for entry in self._entries()), *model_offload.methods()]

    def _recipes(self) -> list[Recipe]:
        own = [recipe for family in self.families for recipe in family.recipes]
        return own + search.layer_recipes()

    def _classes(self) -> set[type]:
        return {recipe.owner for recipe in self._recipes()} | {cls for cls, *_ in self._methods()}

    def _intercept(self) -> None:
        _live.add(self)
        _watch_assignments()
        recipes, methods = self._recipes(), self._methods()
        for recipe in recipes:
            recipe.intercept()
        for method in methods:
            forwards.intercept(*method)
        places = [(own.owner, own.method) for own in recipes if own.stock_class is not None]
        places += [(cls, name) for cls, name, _ in methods]
        self._intercepted = places, self._interception(places)

    def _interception(self, places: list[tuple[Any, str]]) -> object:
        return dict_version(sys.modules), [getattr(*place, None) for place in places]


def _hides_its_stream(model: nn.Module, readers: str) -> bool:
    """Whether no code can see the stream's layout, or depends on it for its bits."""
    for name, module in model.named_modules():
        is_known = MARK in vars(module) or type(module) is nn.LayerNorm
        if has_torch_hooks(module) or (not is_known and re.fullmatch(readers, name)):
            return False
    return True


def unmark(model: nn.Module) -> None:
    """Removes the patches of a model and of its parts. What it shares with others stays theirs."""
    modules = set(model.modules())
    marked = {vars(module)[MARK] for module in modules if MARK in vars(module)}
    # A block from the first format's pickle names its patch only in its forward.
    bound = (getattr(vars(module).get("forward"), "args", ()) for module in modules)
    marked |= {first for arguments in bound for first in arguments[:1] if isinstance(first, Patch)}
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


@functools.cache
def _watch_assignments() -> None:
    """Has PyTorch say when a module inside a block is replaced, which the outline cannot show."""

    def assigned(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        state = vars(parent).get(MARK)
        if state is not None and class_of(parent) is not state.model_class:
            state.outline = None

    nn.modules.module.register_module_module_registration_hook(assigned)
