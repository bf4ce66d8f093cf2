"""A model's graphs: those of its whole step, and where that cannot be replayed, of its blocks."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ditfuse.offloading.tenancy import tenancy_of
from ditfuse.patching.record import RECORD
from ditfuse.patching.replay import gpu as gpus
from ditfuse.patching.replay import obstacles
from ditfuse.patching.replay.keys import Unreplayable
from ditfuse.patching.replay.unit import NotWorthIt, Outcome, Unit, Work
from ditfuse.runtime.experiment import is_capturing
from ditfuse.runtime.step import log, within

MOST_GRAPHS = 32
FEWEST_MODULES = 6
"""A block with fewer costs the host less than its replay would."""


class Graphs:
    def __init__(self, most: int = MOST_GRAPHS, frozen: bool = False) -> None:
        self.most, self.frozen = most, frozen
        self.replayed = self.replayed_blocks = 0
        self.reasons = Counter[str]()
        """The calls that could not be replayed, by cause."""
        self.whole: Unit | None = None
        self._blocks = weakref.WeakKeyDictionary[object, Unit | None]()
        """By their records, which a copy of a block does not share."""
        self._owner: weakref.ref[nn.Module] | None = None

    def serves(self, model: nn.Module) -> bool:
        """A shallow copy of a model starts with the same `Graphs`."""
        self._owner = self._owner or weakref.ref(model)
        return self._owner() is model

    def set_options(self, most: int, frozen: bool) -> None:
        self.most, self.frozen = most, frozen
        for unit in filter(None, (self.whole, *self._blocks.values())):
            unit.keep_at_most(most)

    def refuse(self, cause: str) -> None:
        log.debug("A call is not replayed: %s", cause)
        self.reasons[cause] += 1

    def run_step(
        self,
        model: nn.Module,
        step: Work,
        devices: Iterable[torch.device],
        blocks: bool,
        *call: Any,
    ) -> Any:
        """`step(*call)`, where `call` is the arguments and the keywords."""
        self.whole = self.whole or Unit(type(model))
        try:
            outcome = self._through(self.whole, model, step, devices, call)
        except Unreplayable as error:
            self.refuse(str(error))
            blocks = blocks and not isinstance(error, NotWorthIt)
        else:
            self.replayed += outcome.replayed
            if outcome.refusal:
                self.refuse(outcome.refusal)
            return outcome.results
        return self.run_in_blocks(model, step, *call) if blocks else step(*call)

    def run_in_blocks(self, model: nn.Module, step: Work, *call: Any) -> Any:
        if tenancy := tenancy_of(model):
            tenancy.tenant.wants_graphs = True
        moves = obstacles.moving_weights(model) and not tenancy
        is_possible = not (obstacles.in_surroundings() or moves)
        with within(graphs=self if is_possible else None):
            return step(*call)

    def has_some_for(self, block: nn.Module) -> bool:
        record = vars(block).get(RECORD)
        unit = record and record.block() is block and self._blocks.get(record)
        return bool(unit and unit.recordings)

    def run_block(
        self, block: nn.Module, work: Work, devices: Iterable[torch.device], *call: Any
    ) -> Any:
        """For a block whose record has found nothing in the way, or that has graphs."""
        record, model = vars(block)[RECORD], self._owner() if self._owner else None
        if record not in self._blocks:
            is_large = len([*block.modules()]) > FEWEST_MODULES
            self._blocks[record] = Unit(type(model)) if is_large else None
        unit, tenancy = self._blocks[record], model is not None and tenancy_of(model)
        is_cramped = bool(tenancy and not tenancy.budget.may_capture)
        if unit is not None and (unit.recordings or not is_cramped):
            try:
                outcome = self._through(unit, block, work, devices, call, is_cramped)
            except Unreplayable as error:
                self.refuse(f"{type(block).__name__}: {error}")
            else:
                if tenancy and not outcome.replayed:
                    tenancy.budget.has_captured = True
                self.replayed_blocks += outcome.replayed
                if outcome.refusal:
                    self.refuse(f"{type(block).__name__}: {outcome.refusal}")
                return outcome.results
        return work(*call)

    def _through(
        self,
        unit: Unit,
        module: nn.Module,
        work: Work,
        devices: Iterable[torch.device],
        call: Any,
        frozen: bool = False,
    ) -> Outcome:
        gpu = next(filter(None, map(gpus.gpu_of, devices)), None)
        if gpu is None or is_capturing(gpu.device):
            return Outcome(work(*call))
        if reason := obstacles.in_surroundings():
            raise NotWorthIt(reason)
        with gpu.lock:
            found: Outcome | Callable[[], Any] = unit.run(
                module, work, gpu, call, self.most, self.frozen or frozen
            )
        return found if isinstance(found, Outcome) else Outcome(found())
