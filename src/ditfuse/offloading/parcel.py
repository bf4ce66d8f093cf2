"""`Parcel`: tensors that move together, and the life of each of them.

At home, a tensor's `data` is host memory. On the device, it is a part of the parcel's image. So
whatever a user does to a weight acts on its present value, and is found by looking at it: a new
`data` has another place, and an edit of the image changes its checksum.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ditfuse.offloading import watching
from ditfuse.offloading.checksum import checksum
from ditfuse.offloading.link import Link
from ditfuse.offloading.weights import Place, as_memory, inside, is_movable, place
from ditfuse.runtime.launch import ceil_div

ALIGNMENT = 512
"""As PyTorch's allocator has it. Libraries choose their kernels by a weight's alignment."""


def aligned(nbytes: int, to: int = ALIGNMENT) -> int:
    return ceil_div(nbytes, to) * to


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those that `to` would give it."""
    return (
        tensor.stride()
        if tensor.is_contiguous()
        else torch.empty_like(tensor, device="meta").stride()
    )


def _view(buffer: Tensor, start: int, like: Tensor) -> Tensor:
    """It has a storage of its own, so that saving it saves nothing else."""
    start += int(buffer.storage_offset())
    storage = buffer.untyped_storage()[start : start + like.nbytes]
    with torch.inference_mode(like.is_inference()):
        view = torch.empty(0, dtype=like.dtype, device=buffer.device)
        return view.set_(storage, 0, like.shape, _dense_strides(like))


def _bytes(dense: Tensor) -> Tensor:
    start = dense.storage_offset() * dense.element_size()
    view = torch.empty(0, dtype=torch.uint8, device=dense.device)
    return view.set_(dense.untyped_storage(), start, (dense.nbytes,), (1,))


def _holders(view: Tensor) -> int:
    """How many tensors share its storage, whose own Python object counts too."""
    return torch._C._storage_Use_Count(view.untyped_storage()._cdata) - 1


class Home:
    """The host memory of tensors that were packed together: a pinned buffer, or their own."""

    def __init__(self, tensors: Sequence[Tensor], link: Link) -> None:
        *self.starts, self.nbytes = accumulate((aligned(t.nbytes) for t in tensors), initial=0)
        self.pinned = pinned = link.pinned(self.nbytes)
        self.views = [
            _view(pinned.bytes, start, own) if pinned else _unpinned(own)
            for start, own in zip(self.starts, tensors)
        ]
        for view, own in zip(self.views, tensors):
            if view.data_ptr() != own.data_ptr():
                _bytes(view).copy_(_bytes(_dense(own)))
        self.places = set(map(place, self.views))

    def copies(self, image: Tensor) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Each stretch of its image with its own bytes, and whether they are pinned."""
        if self.pinned:
            yield image, self.pinned.bytes, True
        else:
            for start, view in zip(self.starts, self.views):
                yield image[start : start + view.nbytes], _bytes(view), False


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride() == _dense_strides(tensor) else tensor.clone()


def _unpinned(tensor: Tensor) -> Tensor:
    """A weight that is mapped from a file stays so, and takes no memory that the host lacks."""
    if tensor.is_cpu and tensor.stride() == _dense_strides(tensor):
        return tensor.data
    return _view(torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu"), 0, tensor)


@dataclass(eq=False)
class Image:
    """A parcel's bytes on the device."""

    buffer: Tensor
    uploaded: Any
    versions: list[int]
    """Those of the parcel's tensors when the upload started."""
    watched: Sequence[Tensor] = ()
    """Those that other code can reach at home meanwhile."""
    views: dict[Place, Tensor] = field(default_factory=dict)
    """By their places at home."""
    homes: dict[Place, Tensor] = field(default_factory=dict)
    """By their places here."""
    checksum: Tensor | None = None
    """As it was uploaded. It is None until the current stream has waited for that."""
    has_changed: Callable[[], bool] | None = None
    """It is set once the image is about to be given up."""
    is_spent: bool = False
    """All of its values are at home."""


class Parcel:
    """Each method can be interrupted and called again, since tensors are known by their places."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.tensors: list[Tensor] = []
        self.homes: list[Home] = []
        self.image: Image | None = None
        self._shells: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(home.nbytes for home in self.homes)

    def take(self, tensors: Iterable[Tensor]) -> bool:
        """Makes these its tensors. Says whether they are just those that it has placed."""
        self.tensors, self._shells = [], []
        for tensor in tensors:
            (self.tensors if is_movable(tensor) else self._shells).append(tensor)
        return self.has_just(self.tensors)

    def has_just(self, tensors: list[Tensor]) -> bool:
        """Whether these are its tensors, and all lie where it has placed them."""
        if len(tensors) != len(self.tensors) or not all(map(is_, tensors, self.tensors)):
            return False
        places = set(map(place, tensors))
        if self.image is not None and self.image.homes:
            return places == self.image.homes.keys()
        return places == set().union(*(home.places for home in self.homes))

    @as_memory
    def pack(self) -> None:
        """Brings all home. No home is overwritten for that, since a user may have kept a view."""
        self.recall()
        places = set(map(place, self.tensors))
        self.homes = [home for home in self.homes if home.places <= places]
        housed = set().union(*(home.places for home in self.homes))
        if strays := {place(own): own for own in self.tensors if place(own) not in housed}:
            home = Home([*strays.values()], self.link)
            self.homes.append(home)
            self._point(dict(zip(strays, home.views)))

    def _point(self, views: dict[Place, Tensor]) -> None:
        for tensor in self.tensors:
            if (view := views.get(place(tensor))) is not None:
                tensor.data = view
        for shell in reversed(self._shells):
            _follow_insides(shell)

    def _stretches(self) -> Iterator[tuple[Home, int]]:
        return zip(self.homes, accumulate((home.nbytes for home in self.homes), initial=0))

    def _copies(self, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor, bool]]:
        for home, start in self._stretches():
            yield from home.copies(buffer[start : start + home.nbytes])

    @as_memory
    def send(self, buffer: Tensor | None = None) -> None:
        """Starts its upload, to that buffer or to a new one."""
        buffer = self.link.allocate(self.nbytes) if buffer is None else buffer[: self.nbytes]
        self.image = Image(buffer, self.link.upload(self._copies(buffer)), self._versions())

    def send_ahead(self, buffer: Tensor | None = None) -> None:
        """As `send`, where other code runs before its tensors point to the image."""
        self.send(buffer)
        assert self.image is not None
        self.image.watched = self.tensors
        watching.start(self.tensors)

    def _versions(self) -> list[int]:
        return [own._version for own in self.tensors if not own.is_inference()]

    @as_memory
    def point_to_image(self) -> None:
        image = self.image
        assert image is not None
        if not image.homes:
            if image.versions != self._versions() or not watching.are_unused(image.watched):
                image.uploaded = self.link.upload(self._copies(image.buffer))  # With the edits.
            watching.stop(image.watched)
            views = [
                (own, _view(image.buffer, start + offset, own))
                for home, start in self._stretches()
                for offset, own in zip(home.starts, home.views)
            ]
            image.views = {place(own): view for own, view in views}
            image.homes = {place(view): own for own, view in views}
        image.has_changed = None
        self._point(image.views)

    @as_memory
    def arrive(self) -> None:
        """From here on, work on the current stream may use the image."""
        image = self.image
        if image is not None and image.checksum is None:
            self.link.wait_for(image.uploaded, image.buffer)
            image.checksum = checksum(image.buffer)

    @as_memory
    def check(self) -> None:
        """Asks the device whether the image has changed, and does not wait for the answer."""
        image = self.image
        if image is not None and image.checksum is not None and image.has_changed is None:
            image.has_changed = self.link.answer((checksum(image.buffer) != image.checksum).any())

    @as_memory
    def leave_slot(self, present: Iterable[Tensor]) -> None:
        """Points home ahead of `recall`, and copies what a forward has made from the image."""
        assert self.image is not None
        self._point(self.image.homes)
        start, nbytes = self.image.buffer.data_ptr(), len(self.image.buffer)
        for tensor in present:
            if is_movable(tensor) and 0 <= tensor.data_ptr() - start < nbytes:
                tensor.data = tensor.clone()
        self.check()

    def is_still_viewed(self) -> bool:
        """After `leave_slot`: whether other code has kept a view of a weight, as in a result."""
        assert self.image is not None
        return any(_holders(view) > 1 for view in self.image.views.values())

    def is_out_of_reach(self) -> bool:
        """At home: whether its own tensors are the only way to its memory."""
        views = (view for home in self.homes for view in home.views)
        return all(home.pinned for home in self.homes) and all(_holders(own) == 2 for own in views)

    @as_memory
    def recall(self) -> None:
        """Writes the image home if it has changed, and gives it up."""
        if (image := self.image) is None:
            return
        self.check()
        if not image.is_spent and image.has_changed is not None and image.has_changed():
            for there, here, _ in self._copies(image.buffer):
                here.copy_(there)
        image.is_spent = True
        watching.stop(image.watched)
        self._point(image.homes)
        self.image = None

    @as_memory
    def addresses(self) -> list[tuple[Tensor, int]]:
        return [*zip(self.tensors, map(Tensor.data_ptr, self.tensors))]

    @as_memory
    def reclaim(self, addresses: list[tuple[Tensor, int]]) -> None:
        """Takes back the tensors that a forward has moved, as layerwise casting does each time."""
        for tensor, address in addresses:
            if tensor.data_ptr() != address and self.image is not None:
                home = self.image.homes.get((address, *place(tensor)[1:]))
                if home is not None and tensor.device == self.link.device:
                    view = self.image.views[place(home)]
                    _bytes(view).copy_(_bytes(tensor).clone())
                    tensor.data = view


def _follow_insides(shell: Any) -> None:
    """A quantised weight has a device of its own, by which others tell where its model is."""
    if (parts := inside(shell)) and shell.device != parts[0].device:
        shell.data = Tensor._make_wrapper_subclass(
            type(shell), shell.shape, shell.stride(), dtype=shell.dtype, device=parts[0].device
        )
