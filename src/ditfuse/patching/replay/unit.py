"""The graphs of one module: when a call is captured, replayed, or left to run as usual.

The first call with a key runs as usual. The second does too, while it is watched for all that a
graph cannot do. Then it is captured, and the graph is kept if its replay has that call's bits.
"""

import contextlib
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse.patching.replay import code, keys, obstacles
from ditfuse.patching.replay.adapters import Adapters, Scalings, uploaded
from ditfuse.patching.replay.gpu import Gpu
from ditfuse.patching.replay.keys import NotNow, Unreplayable
from ditfuse.patching.replay.recording import Recording
from ditfuse.patching.replay.snapshot import Snapshot
from ditfuse.runtime.buffers import copy_of
from ditfuse.runtime.evidence import agree
from ditfuse.runtime.experiment import generators
from ditfuse.runtime.memo import noting
from ditfuse.runtime.step import note_all, within
from ditfuse.runtime.tally import summary

MOST_PATIENCE = 64
MEMORY = 8192
"""After so many calls, each key's count is halved."""
_MOST_REFUSALS = 256
_WORTHWHILE_REPLAYS = 8
_DRAWS = "random numbers were drawn during its step"

Work = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class NotWorthIt(Unreplayable):
    """The call could be captured, so there is no point in trying its blocks instead."""


class Key(NamedTuple):
    arguments: Hashable
    padded: bool | None
    device: torch.device
    conditions: Hashable
    adapters: Hashable


@dataclass
class Refusal:
    """Why a key has no graph, and for how many calls that is taken to hold."""

    reason: str
    lasts: float
    calls: int = 0


class Outcome(NamedTuple):
    results: Any
    replayed: bool = False
    refusal: str = ""


class Unit:
    def __init__(self, kind: type) -> None:
        self.recordings: dict[Key, Recording] = {}
        """They hold for as long as the snapshot does, as do the refusals."""
        self._kind, self._refusals = kind, dict[Key, Refusal]()
        self._snapshot: Snapshot | None = None
        self._sightings, self._calls = Counter[Key](), 0
        self._patience = 1
        """How many calls with a key run before it is captured."""
        self._blocker: str | None = None
        """The name of a module that has ruled a replay out."""
        self._table: tuple[list[Any], Tensor] | None = None

    def run(
        self, module: nn.Module, work: Work, gpu: Gpu, call: Any, most: int, frozen: bool
    ) -> Outcome | Callable[[], Any]:
        """Under the GPU's lock. It raises `Unreplayable` before it has done anything.

        Before a capture it gives a function, which the caller runs without the lock.
        """
        self._check_blocker(module)
        adapters = self._snapshot.adapters if self._snapshot else Adapters(module)
        given, scalings = list[Any](), adapters.scalings()
        key = self._key(module, gpu, call, given, adapters.key(scalings))
        recording = self.recordings.get(key)
        self._count(key, recording)
        if recording or key in self._refusals:
            if recording is None:
                self._refuse_again(module, key, frozen)
            elif outcome := self._replay(module, recording, given + self._uploaded(scalings, gpu)):
                return outcome
            return self.run(module, work, gpu, call, most, frozen)
        if frozen:
            raise NotWorthIt("its graphs are frozen, and there is none for this call")
        waiting = self._calls_before_a_capture(most) - self._sightings[key]
        if waiting > 0:
            raise NotWorthIt("its state or its shapes keep changing, so a capture would not pay")
        if self._snapshot and not self._snapshot.holds(module):
            self._forget()
            return self.run(module, work, gpu, call, most, frozen)
        self._look_for_a_blocker(module)
        call = (*call, *self._uploaded(scalings, gpu))
        if waiting == 0:  # It has the kernels of a graph compiled.
            return lambda: _as_in_a_graph(work, adapters, [], *call)
        if sys.getprofile() is not None:
            raise NotWorthIt("it cannot be watched for a capture while a profiler is on")
        self.keep_at_most(most - 1)
        return self._capture(module, gpu, work, call, key)

    def keep_at_most(self, count: int) -> None:
        in_demand = sorted(self.recordings.items(), key=lambda own: -own[1].sightings)
        self.recordings = dict(in_demand[:count])

    def _key(
        self, module: nn.Module, gpu: Gpu, call: Any, given: list[Any], adapters: Hashable
    ) -> Key:
        arguments = keys.describe(call, given)
        if any(isinstance(own, Tensor) and own.device != gpu.device for own in given):
            raise Unreplayable("its arguments are on several devices")
        asks = type(module).__module__.startswith("transformers.")
        padded = obstacles.has_padding(call[1]) if asks else None
        return Key(arguments, padded, gpu.device, keys.conditions(gpu.device), adapters)

    def _count(self, key: Key, recording: Recording | None) -> None:
        self._calls += 1
        if self._calls % MEMORY == 0:
            self._sightings = Counter({own: n // 2 for own, n in self._sightings.items() if n > 1})
            for own in self.recordings.values():
                own.sightings //= 2
        if recording:
            recording.sightings += 1
        else:
            self._sightings[key] += 1

    def _calls_before_a_capture(self, most: int) -> int:
        """A new graph pushes an old one out only if its key is far more in demand."""
        if len(self.recordings) < most:
            return self._patience
        return max(2 * min(own.sightings for own in self.recordings.values()), MOST_PATIENCE)

    def _uploaded(self, scalings: list[float], gpu: Gpu) -> list[Tensor]:
        if not scalings:
            return []
        stream = gpu.current_stream()  # Another stream might read it early, or after it is freed.
        if self._table is None or self._table[0] != [stream, *scalings]:
            self._table = [stream, *scalings], uploaded(scalings, gpu.device)
        return [self._table[1]]

    def _replay(self, module: nn.Module, recording: Recording, given: list[Any]) -> Outcome | None:
        """None if the recording no longer holds.

        The check of a model takes long, so the GPU starts before it. A stale replay is thrown
        away. It could do harm only through an index past the end of an old embedding.
        """
        if (snapshot := self._snapshot) and snapshot.has_its_memory():
            results = [] if snapshot.has_embeddings else [recording.run(given)]
            if snapshot.holds(module):
                recording.replays += 1
                note_all(recording.counts)
                return Outcome(results[0] if results else recording.run(given), replayed=True)
        self._forget()
        return None

    def _refuse_again(self, module: nn.Module, key: Key, frozen: bool) -> None:
        """It returns only if the refusal no longer holds."""
        snapshot, refusals = self._snapshot, self._refusals
        if refusal := refusals.get(key):
            refusal.calls += 1
            if refusal.calls > refusal.lasts and not frozen:
                del refusals[key]
                return
            is_due = refusal.calls <= 8 or refusal.calls % 16 == 0
            if not (snapshot and is_due) or snapshot.holds(module):
                raise Unreplayable(refusal.reason)
        self._forget()

    def _check_blocker(self, module: nn.Module) -> None:
        if self._blocker is not None:
            with contextlib.suppress(AttributeError):  # It may have been removed since.
                blocker = module.get_submodule(self._blocker)
                if reason := obstacles.in_module(blocker, blocker is module):
                    raise Unreplayable(reason)
            self._blocker = None

    def _look_for_a_blocker(self, module: nn.Module) -> None:
        """It is remembered, so that later calls need not look at the other modules."""
        for name, inner in module.named_modules():
            if reason := obstacles.in_module(inner, inner is module):
                self._blocker, self._snapshot = name, None
                self.recordings, self._refusals = {}, {}
                raise Unreplayable(reason)

    def _forget(self) -> None:
        """Drops all graphs. Any thread that frees a weight calls it, so it edits no container.

        A capture costs a few steps. After one that did not pay, the next waits twice as long.
        """
        dropped, self.recordings, self._refusals = [*self.recordings.values()], {}, {}
        self._sightings = Counter()
        if self._snapshot is not None:
            self._snapshot, paid = None, any(own.replays >= _WORTHWHILE_REPLAYS for own in dropped)
            self._patience = 1 if paid else min(2 * self._patience, MOST_PATIENCE)

    def _take_snapshot(self, module: nn.Module, functions: dict[int, code.Function]) -> Snapshot:
        forget, earlier = weakref.WeakMethod(self._forget), self._snapshot
        self._snapshot = snapshot = Snapshot(module, functions, lambda lost: (forget() or bool)())
        snapshot.adapters.baked = earlier.adapters.baked if earlier else []
        return snapshot

    def _capture(self, module: nn.Module, gpu: Gpu, work: Work, call: Any, key: Key) -> Outcome:
        """Its results are those of the call that it watches."""
        snapshot, given = self._snapshot or self._take_snapshot(module, {}), list[Any]()
        adapters, outline, read = snapshot.adapters, keys.describe(call, given), list[set[int]]()
        tensors = [own for own in given if isinstance(own, Tensor)]
        before, random = [*map(copy_of, tensors)], _random_states(gpu.device)

        def as_in_a_graph(*call: Any) -> Any:
            return _as_in_a_graph(work, adapters, read, *call)

        with gpu.syncs() as syncs:
            results, ran = code.traced(lambda: as_in_a_graph(*call))
        drew_on_the_host, *drew = (a != b for a, b in zip(random, _random_states(gpu.device)))
        try:
            if not snapshot.holds(module) or adapters.key(adapters.scalings()) != key.adapters:
                self._snapshot, self.recordings = None, {}  # Its blocks may still be at rest.
                raise NotNow("its step changes its own state")
            snapshot = self._take_snapshot(module, snapshot.code | ran)
            if reason := obstacles.first_sync(syncs, key.padded) or obstacles.in_code(ran.values()):
                raise Unreplayable(reason)
            if keys.describe(call, []) != outline or not agree(before, tensors):
                raise Unreplayable("it writes to its arguments")
            if drew_on_the_host:  # If that was this step, its capture would draw again.
                raise NotNow(_DRAWS)
            parts = gpu, as_in_a_graph, call, snapshot.tensors(module), self._kind
            recording = _proven(lambda: Recording(*parts), given, results, any(drew))
            recording.sightings = self._sightings[key]
            key = self._with_baked(key, snapshot.adapters, read)
            self.recordings[key] = recording
        except Unreplayable as error:
            if len(self._refusals) >= _MOST_REFUSALS:
                self._refusals = {}
            lasts = MOST_PATIENCE if type(error) is NotNow else math.inf
            self._refusals[key] = Refusal(str(error), lasts)
            return Outcome(results, refusal=str(error))
        return Outcome(results)

    def _with_baked(self, key: Key, adapters: Adapters, read: list[set[int]]) -> Key:
        """A scaling that no kernel has read from memory belongs to the key from now on."""
        if new := adapters.in_use() - {*adapters.baked} - (read[-1] if read else set()):
            adapters.baked, self.recordings = sorted({*adapters.baked, *new}), {}
        return key._replace(adapters=adapters.key(adapters.scalings()))


def _as_in_a_graph(
    work: Work, adapters: Adapters, read: list[set[int]], args: Any, kwargs: Any, *table: Tensor
) -> Any:
    """It appends the places of the scalings that were read from the table."""
    scalings = Scalings(adapters, *table) if table else None
    with within(replayable=True, graphs=None, memo={}), noting(Scalings, scalings):
        results = work(args, kwargs)
    read += [scalings.read] if scalings else []
    return results


def _random_states(device: torch.device) -> list[bytes]:
    return [bytes(own.get_state().tolist()) for own in generators(device)]


def _proven(
    record: Callable[[], Recording], given: list[Any], results: Any, drew: bool
) -> Recording:
    """A recording whose replay has given `results`.

    A step that draws on the GPU cannot be captured. If it can, it was another thread that `drew`.
    """
    expected, found = [*given], [*given]
    outline = keys.describe(results, expected)
    try:
        recording = record()
        replayed = recording.run(given)
    except Unreplayable:
        raise
    except Exception as error:  # The step itself has succeeded, so no error is the caller's.
        raise NotNow(_DRAWS if drew else f"its capture failed ({summary(error)})") from None
    same_outline = keys.describe(replayed, found) == outline
    tensors = ([x for x in own[len(given) :] if isinstance(x, Tensor)] for own in (found, expected))
    if not (same_outline and agree(*tensors)):
        raise NotNow(_DRAWS if drew else "its replay does not give the bits of its step")
    return recording
