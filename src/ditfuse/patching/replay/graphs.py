"""A model's graphs: when a call is captured, replayed, or left to run as usual.

The first call with a key runs as usual. The second does too, while it is watched for all that a
graph cannot do. Then it is captured, and the graph is kept if its replay has that call's bits.
"""

import contextlib
import math
import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse.patching.replay import code, keys, obstacles
from ditfuse.patching.replay import gpu as gpus
from ditfuse.patching.replay.gpu import Gpu
from ditfuse.patching.replay.keys import NotNow, Unreplayable
from ditfuse.patching.replay.recording import Recording
from ditfuse.patching.replay.snapshot import Snapshot
from ditfuse.runtime.buffers import copy_of
from ditfuse.runtime.evidence import agree
from ditfuse.runtime.experiment import is_capturing
from ditfuse.runtime.step import log, note_all
from ditfuse.runtime.tally import summary

MOST_GRAPHS = 8
_MOST_KEYS = 256
_WORTHWHILE_REPLAYS = 8
_MOST_PATIENCE = 64
_UNSETTLED = "its state or its shapes keep changing, so a capture would not pay"
_DRAWS = "random numbers were drawn during its step"

Step = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Key(NamedTuple):
    arguments: Hashable
    padded: bool | None
    device: torch.device
    conditions: Hashable


@dataclass
class Refusal:
    """Why a key has no graph, and for how many more calls that is taken to hold."""

    reason: str
    calls: float


class Graphs:
    def __init__(self) -> None:
        self.replayed = 0
        self.reasons = Counter[str]()
        """The calls that could not be replayed, by cause."""
        self._owner: weakref.ref[nn.Module] | None = None
        self._snapshot: Snapshot | None = None
        self._known = OrderedDict[Hashable, Recording | Refusal]()
        """Each key's graph, or why it has none. They hold for as long as the snapshot does."""
        self._sightings = Counter[Hashable]()
        self._patience = 1
        """How many calls with a key run before it is captured."""
        self._blocker: str | None = None
        """The name of a module that has ruled a replay out."""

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
                self.refuse(str(error))
        return step(*call)

    def refuse(self, cause: str) -> None:
        log.debug("A step is not replayed: %s", cause)
        self.reasons[cause] += 1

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
        return Key(arguments, padded, gpu.device, keys.conditions(gpu.device))

    def _replay(self, model: nn.Module, key: Key, tensors: list[Tensor]) -> list[Any]:
        """A list of the results, which is empty unless a graph for the present model gave them.

        The check of the model takes milliseconds, so the GPU starts before it. A stale replay is
        thrown away. It could do harm only through an index past the end of an old embedding.
        """
        snapshot, all_known = self._snapshot, self._known
        if snapshot is None:
            return []
        known, valid = all_known.get(key), snapshot.has_its_memory()
        early = valid and isinstance(known, Recording) and not snapshot.has_embeddings
        results = [known.run(tensors)] if early else []  # type: ignore[union-attr]
        if not (valid and snapshot.holds(model)):
            self._forget()
            return []
        if known is None:
            return []
        all_known.move_to_end(key)
        if isinstance(known, Refusal):
            known.calls -= 1
            if known.calls <= 0:
                del all_known[key]
            raise Unreplayable(known.reason)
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
            if sys.getprofile() is not None:
                raise Unreplayable("it cannot be watched for a capture while a profiler is on")
            return True
        if self._sightings[key] > 1 or self._patience > 2:
            raise Unreplayable(_UNSETTLED)
        return False

    def _look_for_a_blocker(self, model: nn.Module) -> None:
        """The module is remembered, so that later calls need not look at the others."""
        for name, module in model.named_modules():
            if reason := obstacles.in_module(module, module is model):
                self._blocker, self._snapshot, self._known = name, None, OrderedDict()
                raise Unreplayable(reason)

    def _forget(self) -> None:
        """Drops all graphs. Any thread that frees a weight calls it, so it edits no container."""
        dropped, self._known, self._sightings = self._known, OrderedDict(), Counter()
        if self._snapshot is not None:
            self._snapshot = None
            self._learn_from([*dropped.values()])

    def _learn_from(self, dropped: Iterable[Recording | Refusal]) -> None:
        """A capture costs a few steps. After one that did not pay, the next waits twice as long."""
        paid = any(isinstance(r, Recording) and r.replays >= _WORTHWHILE_REPLAYS for r in dropped)
        self._patience = 1 if paid else min(2 * self._patience, _MOST_PATIENCE)

    def _take_snapshot(self, model: nn.Module, functions: dict[int, code.Function]) -> Snapshot:
        forget = weakref.WeakMethod(self._forget)
        snapshot = Snapshot(model, functions, lambda lost: (forget() or bool)())
        self._snapshot = snapshot
        return snapshot

    def _capture(
        self, model: nn.Module, gpu: Gpu, step: Step, call: Any, tensors: list[Tensor], key: Key
    ) -> Any:
        """Returns the results of the call that it watches."""
        known = self._known
        if len(known) >= MOST_GRAPHS:
            oldest, dropped = known.popitem(last=False)
            self._sightings.pop(oldest, None)
            self._learn_from([dropped])
            del dropped
        snapshot = self._snapshot or self._take_snapshot(model, {})
        before, random = [copy_of(tensor) for tensor in tensors], _random_states(gpu.device)
        with gpu.syncs() as syncs:
            results, ran = code.traced(lambda: step(*call))
        drew_on_the_host, *drew = (a != b for a, b in zip(random, _random_states(gpu.device)))
        try:
            if not snapshot.holds(model):
                raise Unreplayable("its step changes its own state")
            snapshot = self._take_snapshot(model, snapshot.code | ran)
            if reason := obstacles.first_sync(syncs, key.padded) or obstacles.in_code(ran.values()):
                raise Unreplayable(reason)
            if keys.describe(call, []) != key.arguments or not agree(before, tensors):
                raise Unreplayable("it writes to its arguments")
            if drew_on_the_host:  # If that was this step, its capture would draw again.
                raise NotNow(_DRAWS)
            parts = gpu, step, call, tensors, snapshot.tensors(model), type(model)
            known[key] = _proven(lambda: Recording(*parts), tensors, results, any(drew))
        except Unreplayable as error:
            known[key] = Refusal(str(error), _MOST_PATIENCE if type(error) is NotNow else math.inf)
            self.refuse(str(error))
        return results


def _random_states(device: torch.device) -> list[bytes]:
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [bytes(own.get_state().tolist()) for own in (torch.default_generator, *gpus)]


def _proven(
    record: Callable[[], Recording], tensors: list[Tensor], results: Any, drew: bool
) -> Recording:
    """A recording whose replay has given `results`.

    A step that draws on the GPU cannot be captured. If it can, it was another thread that `drew`.
    """
    expected, found = list[Tensor](), list[Tensor]()
    outline = keys.describe(results, expected)
    try:
        recording = record()
        replayed = recording.run(tensors)
    except Unreplayable:
        raise
    except Exception as error:  # The step itself has succeeded, so no error is the caller's.
        raise NotNow(_DRAWS if drew else f"its capture failed ({summary(error)})") from None
    if keys.describe(replayed, found) != outline or not agree(found, expected):
        raise NotNow(_DRAWS if drew else "its replay does not give the bits of its step")
    return recording
