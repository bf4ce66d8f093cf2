"""Runs a graph without side effects, and lists all that the run has done."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo.draws import PrivateDraws
from ditfuse.runtime.overlap import has_storage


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


def outcome(results: Any, inputs: Sequence[Any], written: Collection[int]) -> list[Any]:
    """What a run has just returned and written."""
    return [*tree_leaves(results), *(inputs[place] for place in written)]


def draws(run: Callable[..., Any], inputs: Sequence[Any], written: Collection[int]) -> bool:
    with PrivateDraws() as private:
        run(*copies(inputs, written))
    return bool(private.generators)


def on_the_side(
    run: Callable[..., Any], inputs: Sequence[Any], written: Collection[int], drawing: bool | None
) -> list[Any]:
    """The outcome of a run that leaves the inputs and the random state alone, and what it drew."""
    inputs, private = copies(inputs, written), PrivateDraws()
    with private if drawing else contextlib.nullcontext():
        results = run(*inputs)
    return outcome(results, inputs, written) + [g.get_state() for g in private.generators.values()]
