"""One captured step, with the buffers that it reads and writes."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.patching.replay.gpu import Gpu
from ditfuse.patching.replay.keys import Unreplayable, describe
from ditfuse.runtime.buffers import copy_of, fill
from ditfuse.runtime.step import counting_apart


def _swapped(tree: Any, old: Sequence[Tensor], new: Iterable[Tensor]) -> Any:
    table = dict(zip(map(id, old), new))
    return tree_map_only(Tensor, lambda tensor: table[id(tensor)], tree)


class _Operands(TorchFunctionMode):
    """Notes each tensor that a function is given, without keeping it alive."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = weakref.WeakValueDictionary[int, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__get__":  # That only reads a shape, a dtype or a device.
            for item in tree_leaves((args, kwargs)):
                if isinstance(item, Tensor):
                    self.alive[id(item)] = item
        return func(*args, **kwargs or {})


class Recording:
    def __init__(
        self,
        gpu: Gpu,
        step: Callable[..., Any],
        call: tuple[Any, Any],
        tensors: Sequence[Tensor],
        own: Iterable[Tensor],
        kind: type,
    ) -> None:
        """Captures `step(*call)`, whose `tensors` are inputs. The model has the `own` ones."""
        self.replays = 0
        self.inputs, self._outputs = [copy_of(tensor) for tensor in tensors], list[Tensor]()
        operands, call = _Operands(), _swapped(call, tensors, self.inputs)

        def work() -> Any:
            device = gpu.device.type
            is_on = torch.is_autocast_enabled(device)
            # Autocast's copies of the weights are freed when it ends, so the graph makes its own.
            with operands, torch.autocast(device, enabled=is_on, cache_enabled=False):
                return step(*call)

        with counting_apart() as self.counts:
            self.graph = gpu.capture(work, kind)
        describe(self.graph.results, self._outputs)
        # A cache may drop a table that the graph goes on reading, so those are kept here.
        known = {id(tensor) for tensor in own}
        self._tables = [t for place, t in operands.alive.items() if place not in known]
        if any(
            tensor.device != gpu.device for tensor in (*operands.alive.values(), *self._outputs)
        ):
            raise Unreplayable("it reads or returns a tensor on another device")
        self._gpu = gpu

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """The results are copies, since the next replay of any graph may overwrite its own."""
        with self._gpu.turn(self.inputs), torch.no_grad():
            for buffer, tensor in zip(self.inputs, tensors):
                fill(buffer, tensor)
            self.graph.replay()
            given = dict(zip(map(id, self.inputs), tensors))
            results = [given[id(y)] if id(y) in given else copy_of(y) for y in self._outputs]
        return _swapped(self.graph.results, self._outputs, results)
