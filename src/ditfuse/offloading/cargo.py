"""`Cargo`: one model's weights, as a parcel for each block and one for the rest, its trunk."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ditfuse.offloading import gates, host, weights
from ditfuse.offloading.link import Link
from ditfuse.offloading.parcel import Parcel

WHOLE = 2**30
"""A model of at most so many bytes is not worth taking apart."""
SLOTS = 2
"""One is in use while the other is filled. Each takes the largest block, or several small ones."""

ONE_AT_A_TIME = threading.RLock()
"""Held by whoever moves weights or runs a model whose weights move."""


class Cargo:
    """It holds no reference to the model, so that the model can hold it.

    A small model is all trunk, unless it is large for the `budget`. The tensors whose ids are
    `fixed` never move.
    """

    def __init__(self, link: Link, budget: float = math.inf, fixed: Container[int] = ()) -> None:
        self.link, self._whole, self._fixed = link, min(WHOLE, budget / 8), fixed
        self.trunk = Parcel(link)
        self.blocks: dict[nn.Module, Parcel] = {}
        """In the order in which they are expected to run."""
        self.resident: Collection[Parcel] = ()
        """The blocks that keep their images. The others pass through the slots."""
        self.slots: list[Tensor] = []
        self.is_running = False
        self._lodgers: list[Parcel] = []
        """The parcels in the slots, in the order of their uploads."""
        self._early: list[Parcel] = []
        """Between two calls, the lodgers that are on their way for the second."""
        self._due: deque[Parcel] = deque()
        self._busy: list[Parcel] = []
        self._called: dict[nn.Module, None] = {}

    @property
    def parcels(self) -> list[Parcel]:
        return [self.trunk, *self.blocks.values()]

    @property
    def held(self) -> int:
        """Its bytes on the device."""
        kept = (own for own in self.parcels if own.image and own not in self._lodgers)
        return sum(own.nbytes for own in kept) + sum(map(len, self.slots))

    def blocks_in(self, model: nn.Module) -> list[nn.Module]:
        """The first stays in the trunk: it hides the first upload, and step caches look into it."""
        return weights.blocks_of(model)[1:] if weights.size_of(model) > self._whole else []

    @weights.as_memory
    def changed(self, model: nn.Module) -> list[Parcel]:
        """Gives each parcel its present tensors, and lists those that must be packed anew."""
        found = {own: weights.tensors_of(block) for block, own in self.blocks.items()}
        found[self.trunk] = weights.tensors_of(model, self.blocks)
        if all(parcel.has_just(tensors) for parcel, tensors in found.items()):
            return []
        owners: dict[int, Parcel] = {}
        for parcel, tensors in found.items():
            for address in {own.data_ptr() for own in tensors if weights.is_movable(own)}:
                owners[address] = self.trunk if address in owners else parcel
        shares: dict[Parcel, list[Tensor]] = {parcel: [] for parcel in found}
        for parcel, tensors in found.items():
            for own in (own for own in tensors if id(own) not in self._fixed):
                shares[owners[own.data_ptr()] if weights.is_movable(own) else parcel].append(own)
        return [parcel for parcel, tensors in shares.items() if not parcel.take(tensors)]

    def survey(self, model: nn.Module, anew: bool = False) -> bool:
        """Follows whatever has been done to the model. Says whether anything has."""
        self.settle(self._early)
        below = (
            child
            for own in weights.modules_of(model, self.blocks)
            for child in own._modules.values()
        )
        if not anew and self.blocks.keys() <= set(below) and not self.changed(model):
            return False
        self.settle()
        self.link.finish_all()
        blocks = self.blocks_in(model)
        for block in self.blocks.keys() - blocks:
            self.blocks[block].recall()
        self.blocks = {block: self.blocks.get(block) or Parcel(self.link) for block in blocks}
        for parcel in self.changed(model):
            parcel.pack()
            host.give_back_freed_memory()
        return True

    def keep(self, trunk: bool, blocks: Collection[Parcel], slots: bool = False) -> None:
        """Gives up all else that it has on the device."""
        self.settle()
        leaving = [own for own in self.blocks.values() if own.image and own not in blocks]
        leaving += [self.trunk] * (not trunk)
        if any(parcel.image for parcel in leaving):
            self.link.finish_all()
        for parcel in leaving:  # All checksums are queued before the first is waited for.
            parcel.check()
        for parcel in leaving:
            parcel.recall()
        self.resident = set(blocks)
        if not slots or any(len(slot) != self._slot_bytes() for slot in self.slots):
            self.slots = []

    def _slot_bytes(self) -> int:
        return max((own.nbytes for own in self.blocks.values()), default=0)

    def send_all(self) -> None:
        """As `to(device)`, but nothing waits for the uploads before `running` or `settle` does."""
        self.resident = set(self.blocks.values())
        if self.trunk.image is None:
            self.trunk.send()
        # One allocation, made during that upload: PyTorch would round each up to 2 MiB.
        due = [own for own in self.blocks.values() if own.image is None]
        sizes = [own.nbytes for own in due]
        for parcel, buffer in zip(due, self.link.allocate(sum(sizes)).split_with_sizes(sizes)):
            parcel.send(buffer)
        for parcel in self.parcels:
            parcel.point_to_image()

    def settle(self, early: Sequence[Parcel] = ()) -> None:
        """Leaves each weight where any code may use it. Only the `early` uploads stay under way."""
        self._early = [*early]
        for parcel in self._lodgers:
            if parcel not in early:
                parcel.recall()
        self._lodgers, self._busy, self._due = [*early], [], deque()
        for parcel in self.parcels:
            if (image := parcel.image) and image.is_spent:
                parcel.recall()
            elif image and (image.checksum is None or image.has_changed) and parcel not in early:
                parcel.point_to_image()
                parcel.arrive()
        if not early:
            self.link.finish_uploads()

    @contextlib.contextmanager
    def running(self, at_once: bool = True, again: bool = False) -> Iterator[None]:
        """For a call of the model. Each block waits for its own weights, and for no others.

        Their uploads start `at_once`, or else when the first of them is called. If the model is
        expected to be called `again`, the link goes on with that call's first blocks.
        """
        try:
            self._early = []
            self.is_running, self._called = True, {}
            if at_once:
                self._start_uploads()
            with self._using(self.trunk), gates.around(self.blocks, self._call):
                yield
            if again:
                self._send_early()
        finally:
            self.is_running = False
            self.settle(self._early)
            self.blocks = {block: self.blocks[block] for block in (*self._called, *self.blocks)}

    def _send_early(self) -> None:
        """Their weights stay at home and are watched, so an edit costs only a second upload."""
        finish_the_others, early = self.link.uploads_so_far(), []
        for parcel in (own for own in self.blocks.values() if own not in self.resident):
            if parcel.image or not parcel.is_out_of_reach() or not self._send(parcel):
                break
            early.append(parcel)
        finish_the_others()
        self._early = early

    def _start_uploads(self) -> None:
        self._due = deque(own for own in self.parcels if own.image is None)
        self._advance()

    def _call(self, block: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        parcel = self.blocks[block]
        if not self._called:
            self._start_uploads()
        self._called[block] = None
        if parcel in self._busy:
            return method(*args, **kwargs)
        try:
            with self._using(parcel):
                return method(*args, **kwargs)
        finally:
            if parcel in self._lodgers:
                parcel.leave_slot(weights.tensors_of(block))
                if parcel.is_still_viewed():
                    self._give_up_the_slot_of(parcel)
                self._vacate(self._lodgers[: self._lodgers.index(parcel)])
                self._advance()

    @contextlib.contextmanager
    def _using(self, parcel: Parcel) -> Iterator[None]:
        if parcel.image is None:  # The blocks run in another order than was expected.
            while parcel in self._due:
                self._due.popleft()
            self._vacate(self._lodgers)
            self._send(parcel, even_without_a_slot=True)
            self._advance()
        image = parcel.image
        if image and (image.has_changed or not image.homes):
            parcel.point_to_image()
        parcel.arrive()
        addresses = parcel.addresses()
        self._busy.append(parcel)
        try:
            yield
        finally:
            self._busy.remove(parcel)
            parcel.reclaim(addresses)

    def _give_up_the_slot_of(self, parcel: Parcel) -> None:
        """No upload overwrites it then, and it is freed with its last view."""
        assert parcel.image is not None
        start = parcel.image.buffer.data_ptr()
        self.slots = [own for own in self.slots if not 0 <= start - own.data_ptr() < len(own)]

    def _vacate(self, parcels: list[Parcel]) -> None:
        """The host waits here, for a block before the one that it has just queued."""
        for parcel in [own for own in parcels if own not in self._busy]:
            parcel.recall()
            self._lodgers.remove(parcel)

    def _advance(self) -> None:
        while self._due and (self._due[0].image or self._send(self._due[0])):
            self._due.popleft()

    def _send(self, parcel: Parcel, even_without_a_slot: bool = False) -> bool:
        if parcel is self.trunk or parcel in self.resident:
            parcel.send_ahead()
            return True
        room = next(self._gaps(parcel.nbytes), None)
        if room is None:
            if len(self.slots) >= SLOTS and not even_without_a_slot:
                return False
            self.slots.append(room := self.link.allocate(self._slot_bytes()))
        self._lodgers.append(parcel)
        parcel.send_ahead(room)
        return True

    def _gaps(self, nbytes: int) -> Iterator[Tensor]:
        """Each slot's rest after its last lodger, if that is so large."""
        images = [own.image.buffer for own in self._lodgers if own.image]
        for slot in self.slots:
            ends = (own.data_ptr() + len(own) - slot.data_ptr() for own in images)
            start = max((end for end in ends if 0 < end <= len(slot)), default=0)
            if len(slot) - start >= nbytes:
                yield slot[start:]
