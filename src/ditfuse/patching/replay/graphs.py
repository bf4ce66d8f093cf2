"""A model's graphs: when a call is captured, replayed, or left to run as usual.

The first call with a key runs as usual. The second does too, while it is watched for all that a
graph cannot do. Then it is captured, and the graph is kept if its replay has that call's bits.
"""

import contextlib
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse.patching.replay import gpu as gpus
from ditfuse.patching.replay import keys, obstacles
from ditfuse.patching.replay.gpu import Gpu
from ditfuse.patching.replay.keys import Unreplayable
from ditfuse.patching.replay.recording import Recording
from ditfuse.patching.replay.snapshot import Snapshot
from ditfuse.runtime import randomness
from ditfuse.runtime.buffers import copy_of
from ditfuse.runtime.selfcheck import is_capturing, same_bits
from ditfuse.runtime.tally import note_all

MOST_GRAPHS = 8
_MOST_KEYS = 256
_WORTHWHILE_REPLAYS = 8
_MOST_PATIENCE = 64
_UNSETTLED = "its state or its shapes keep changing, so a capture would not pay"

Step = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Key(NamedTuple):
    arguments: Hashable
    padded: bool | None
    device: torch.device
    settings: Hashable


class Graphs:
    """Pickles name this class, but hold none of its contents."""

    def __init__(self) -> None:
        self.replayed = 0
        self.reasons = Counter[str]()
        """The calls that could not be replayed, by cause."""
        self._owner: weakref.ref[nn.Module] | None = None
        self._snapshot: Snapshot | None = None
        self._known = OrderedDict[Hashable, Recording | str]()
        """Each key's graph, or why it has none. They hold for as long as the snapshot does."""
        self._sightings = Counter[Hashable]()
        self._patience = 1
        """How many calls with a key run before it is captured."""
        self._blocker: str | None = None
        """The name of a module that has ruled a replay out."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()

    def serves(self, model: nn.Module) -> bool:
        """A shallow copy of a model starts with the same `Graphs`."""
        self._owner = self._owner or weakref.ref(model)
        return self._owner() is model

    def run(self, model: nn.Module, step: Step, devices: list[torch.device], *call: Any) -> Any:
        """`step(*call)`, where `call` is the arguments and the keywords."""
        gpu = next(filter(None, map(gpus.gpu_of, devices)), None)
        if gpu is None or is_capturing(gpu.device):
            return step(*call)
        with Gpu.lock:
            tensors: list[Tensor] = []
            try:
                key = self._key(model, gpu, call, tensors)
                if replay := self._replay(model, key, tensors):
                    return replay[0]
                if self._is_due(model, key):
                    return self._capture(model, gpu, step, call, tensors, key)
            except Unreplayable as error:
                self.reasons[str(error)] += 1
        return step(*call)

    def _key(self, model: nn.Module, gpu: Gpu, call: Any, tensors: list[Tensor]) -> Key:
        if self._blocker is not None:
            with contextlib.suppress(AttributeError):  # It may have been removed since.
                if reason := obstacles.in_module(
                    model.get_submodule(self._blocker), not self._blocker
                ):
                    raise Unreplayable(reason)
            self._blocker = None
        if reason := obstacles.in_surroundings():
            raise Unreplayable(reason)
        arguments = keys.describe(call, tensors)
        if any(tensor.device != gpu.device for tensor in tensors):
            raise Unreplayable("its arguments are on several devices")
        asks = type(model).__module__.startswith("transformers.")
        padded = obstacles.has_padding(call[1]) if asks else None
        return Key(arguments, padded, gpu.device, keys.settings())

    def _replay(self, model: nn.Module, key: Key, tensors: list[Tensor]) -> list[Any]:
        """A list of the results, which is empty unless a graph for the present model gave them.

        The check of the model takes milliseconds, so the GPU starts before it. A stale replay is
        thrown away. It could do harm only through an index past the end of an old embedding.
        """
        snapshot, known = self._snapshot, self._known.get(key)
        if snapshot is None:
            return []
        valid = snapshot.has_its_memory()
        early = valid and isinstance(known, Recording) and not snapshot.has_embeddings
        results = [known.run(tensors)] if early else []  # type: ignore[union-attr]
        if not (valid and snapshot.has_its_contents(model)):
            self._drop(*self._known)
            self._snapshot = None
            self._sightings.clear()
            return []
        if known is None:
            return []
        self._known.move_to_end(key)
        if isinstance(known, str):
            raise Unreplayable(known)
        self.replayed += 1
        known.replays += 1
        note_all(known.counts)
        return results or [known.run(tensors)]

    def _is_due(self, model: nn.Module, key: Key) -> bool:
        """Whether this call is to be captured."""
        if len(self._sightings) >= _MOST_KEYS:
            self._sightings.clear()
        self._sightings[key] += 1
        if self._sightings[key] > self._patience:
            self._look_for_a_blocker(model)
            return True
        if self._sightings[key] > 1 or self._patience > 2:
            raise Unreplayable(_UNSETTLED)
        return False

    def _look_for_a_blocker(self, model: nn.Module) -> None:
        """The module is remembered, so that later calls need not look at the others."""
        for name, module in model.named_modules():
            if reason := obstacles.in_module(module, module is model):
                self._blocker, self._snapshot = name, None
                self._known.clear()
                raise Unreplayable(reason)

    def _drop(self, *keys: Hashable) -> None:
        """A capture costs a few steps. After one that did not pay, the next waits twice as long."""
        dropped = [self._known.pop(key) for key in keys]
        paid = any(isinstance(r, Recording) and r.replays >= _WORTHWHILE_REPLAYS for r in dropped)
        self._patience = 1 if paid else min(2 * self._patience, _MOST_PATIENCE)
        for key in keys:
            self._sightings.pop(key, None)

    def _capture(
        self, model: nn.Module, gpu: Gpu, step: Step, call: Any, tensors: list[Tensor], key: Key
    ) -> Any:
        """Returns the results of the call that it watches."""
        if len(self._known) >= MOST_GRAPHS:
            self._drop(next(iter(self._known)))
        snapshot = self._snapshot = self._snapshot or Snapshot(model)
        before, random = [copy_of(tensor) for tensor in tensors], randomness.state([gpu.device])
        with gpu.syncs() as syncs:
            results = step(*call)
        try:
            if reason := obstacles.first_sync(syncs, key.padded):
                raise Unreplayable(reason)
            if keys.describe(call, []) != key.arguments or not all(map(same_bits, before, tensors)):
                raise Unreplayable("it writes to its arguments")
            if not all(map(same_bits, random, randomness.state([gpu.device]))):
                raise Unreplayable("random numbers were drawn during its step")
            if not snapshot.holds(model):
                raise Unreplayable("its step changes its own state")
            self._known[key] = _proven(gpu, step, call, tensors, snapshot, results)
        except Unreplayable as error:
            self._known[key] = str(error)
            self.reasons[str(error)] += 1
        return results


def _proven(
    gpu: Gpu, step: Step, call: Any, tensors: list[Tensor], snapshot: Snapshot, results: Any
) -> Recording:
    """A recording whose replay has given `results`."""
    expected, found = list[Tensor](), list[Tensor]()
    outline = keys.describe(results, expected)
    try:
        recording = Recording(gpu, step, call, tensors, snapshot.tensors)
        replayed = recording.run(tensors)
    except Unreplayable:
        raise
    except Exception as error:  # The step itself has succeeded, so no error is the caller's.
        cause = " ".join(str(error).split())[:120]
        raise Unreplayable(f"its capture failed ({type(error).__name__}: {cause})") from None
    if keys.describe(replayed, found) != outline or not all(map(same_bits, found, expected)):
        raise Unreplayable("its replay does not give the bits of its step")
    return recording
