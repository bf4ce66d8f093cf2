"""One captured call, with the places in its pool that it reads and writes.

It owns none of them. A replay fills its inputs and copies its results within one turn, so all
graphs of a pool use the same memory, however many there are.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ditfuse.patching.replay.gpu import Gpu
from ditfuse.patching.replay.keys import Unreplayable, describe, rebuilt
from ditfuse.runtime.buffers import copy_of, fill
from ditfuse.runtime.launch import VECTOR_BYTES
from ditfuse.runtime.overlap import span
from ditfuse.runtime.step import counting_apart


def _in(storage: UntypedStorage, offset: int, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, offset, like.shape, like.stride())


def _buffer_for(x: Tensor) -> Tensor:
    """In deterministic mode `torch.empty` would fill it, and a replay would do that too."""
    skipped = x.data_ptr() % VECTOR_BYTES
    return _in(UntypedStorage(skipped + span(x), device=x.device), skipped // x.itemsize, x)


def _unowned(x: Tensor) -> Tensor:
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return _in(storage, x.storage_offset(), x)  # type: ignore[arg-type]


class _Operands(TorchFunctionMode):
    """Notes each tensor that a function is given, without keeping it alive."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = weakref.WeakValueDictionary[int, Tensor]()

    def note(self, items: Iterable[object]) -> None:
        self.alive.update({id(item): item for item in items if isinstance(item, Tensor)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__get__":  # That only reads a shape, a dtype or a device.
            self.note(tree_leaves((args, kwargs)))
        return func(*args, **kwargs or {})


class Recording:
    def __init__(
        self,
        gpu: Gpu,
        work: Callable[..., Any],
        call: Sequence[Any],
        own: Iterable[Tensor],
        kind: type,
    ) -> None:
        """Captures `work(*call)`. The module has the `own` tensors. `kind` picks the pool."""
        self.replays, self._gpu, operands = 0, gpu, _Operands()
        self.sightings = 0
        """Those of its key, which are counted here since a key takes long to hash."""
        device = gpu.device.type

        def captured() -> None:
            given, returned = list[Any](), list[Any]()
            buffered = rebuilt(call, {}, _buffer_for)
            describe(buffered, given)
            is_on = torch.is_autocast_enabled(device)
            # Autocast's copies of the weights are freed when it ends, so the graph makes its own.
            with operands, torch.autocast(device, enabled=is_on, cache_enabled=False):
                results = work(*buffered)
            describe(results, returned)
            operands.note(returned)
            self._inputs, self._results = rebuilt((given, results), {}, _unowned)

        with counting_apart() as self.counts:
            self.graph = gpu.capture(captured, kind)
        # A cache may drop a table that the graph goes on reading, so those are kept here.
        known = {id(tensor) for tensor in own}
        self._tables = [t for place, t in operands.alive.items() if place not in known]
        describe(self._results, outputs := list[Any]())
        tensors = (*operands.alive.values(), *(y for y in outputs if isinstance(y, Tensor)))
        if any(tensor.device != gpu.device for tensor in tensors):
            raise Unreplayable("it reads or returns a tensor on another device")

    def run(self, given: Sequence[Any]) -> Any:
        """`given` is what `describe` has found in the call. The results are the caller's own."""
        if not torch.is_grad_enabled():
            return self._gpu.in_turn(self._replay, given)
        with torch.no_grad():
            return self.run(given)

    def _replay(self, given: Sequence[Any]) -> Any:
        for buffer, item in zip(self._inputs, given):
            if isinstance(item, Tensor):
                fill(buffer, item)
        self.graph.replay()
        return rebuilt(self._results, dict(zip(map(id, self._inputs), given)), copy_of)
