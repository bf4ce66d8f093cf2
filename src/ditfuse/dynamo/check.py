"""Runs a graph without side effects, and compares all that two runs have done."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo.nodes import layout
from ditfuse.runtime import randomness
from ditfuse.runtime.overlap import has_storage
from ditfuse.runtime.selfcheck import same_bits

Devices = Sequence[torch.device]


def copies(inputs: Sequence[Any], written: Collection[int]) -> list[Any]:
    """The inputs, with new memory for those at the `written` places. Aliases stay aliases."""
    storages = [inputs[place].untyped_storage() for place in written if has_storage(inputs[place])]
    clones = {storage.data_ptr(): storage.clone() for storage in storages}

    made: dict[int, Tensor] = {}

    def moved(x: Tensor) -> Tensor:
        """A view stays a view of its base, because the compiled graph is handed that base."""
        if id(x) not in made:
            place = x.shape, x.stride(), x.storage_offset()
            if x._base is not None and x._base.dtype == x.dtype:
                made[id(x)] = moved(x._base).as_strided(*place)
            else:
                memory = clones[x.untyped_storage().data_ptr()]
                made[id(x)] = x.new_empty(0).set_(memory, place[2], *place[:2])
        return made[id(x)]

    def copy(place: int, x: Any) -> Any:
        if isinstance(x, Tensor) and has_storage(x):
            return moved(x) if x.untyped_storage().data_ptr() in clones else x
        return x.clone() if place in written else x

    return [copy(place, x) for place, x in enumerate(inputs)]


def outcome(
    results: Any, inputs: Sequence[Any], written: Collection[int], devices: Devices
) -> list[Any]:
    """What a run has just returned, written and drawn."""
    return [*tree_leaves(results), *(inputs[p] for p in written), *randomness.state(devices)]


def on_the_side(
    run: Callable[..., Any], inputs: Sequence[Any], written: Collection[int], devices: Devices
) -> list[Any]:
    """The outcome of a run that leaves the inputs and the random state as they are."""
    inputs = copies(inputs, written)
    with randomness.kept(devices):
        return outcome(run(*inputs), inputs, written, devices)


def _same(a: Any, b: Any) -> bool:
    """Strides count too: they decide the bits of what comes after the graph."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return layout(a) == layout(b) and same_bits(a, b)
    return repr(a) == repr(b)


def agree(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    return len(found) == len(expected) and all(map(_same, found, expected))
