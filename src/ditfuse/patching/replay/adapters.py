"""What a request may change in a model's LoRAs without making its graphs stale.

Which adapters are active is part of a graph's key. Their scalings are one of its inputs.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse.runtime.memo import noted

SELECTING = ("_active_adapter", "_disable_adapters")
NUMBERS = frozenset({int, float})

_selection, _scaling = itemgetter(*SELECTING), itemgetter("scaling")
_needs_gradient, _is_given = attrgetter("requires_grad"), functools.partial(is_not, None)


def is_lora(module: nn.Module) -> bool:
    own = vars(module)
    return "lora_A" in module._modules and all(name in own for name in (*SELECTING, "scaling"))


class Adapters:
    """The LoRA layers within a module. It holds all of that module's weights."""

    def __init__(self, module: nn.Module) -> None:
        layers = [*filter(is_lora, module.modules())]
        self._layers = [*map(vars, layers)]
        self._weights = [own._parameters.values() for own in module.modules() if own._parameters]
        self.baked: list[int] = []
        """The places of the scalings that PyTorch's own code has put into a graph."""

    def __bool__(self) -> bool:
        return bool(self._layers)

    def scalings(self) -> list[Any]:
        """Those of all adapters, layer by layer. A graph reads a tensor among them itself."""
        values = itertools.chain.from_iterable(map(dict.values, map(_scaling, self._layers)))
        return [value if type(value) in NUMBERS else 0.0 for value in values]

    def key(self, scalings: Sequence[float]) -> Hashable:
        """Selecting an adapter makes it need gradients, by which PyTorch picks products."""
        if not self._layers:
            return None
        baked = [scalings[place] for place in self.baked if place < len(scalings)]
        weights = filter(_is_given, itertools.chain.from_iterable(self._weights))
        return repr([*map(_selection, self._layers), baked, len(scalings)]), bytes(
            map(_needs_gradient, weights)
        )

    def places(self) -> dict[int, dict[str, int]]:
        """For each layer's dict of scalings, by its id, the place of each adapter's."""
        count = itertools.count()
        return {id(own): dict(zip(own, count)) for own in map(_scaling, self._layers)}

    def in_use(self) -> set[int]:
        places, found = self.places(), set()
        for layer in self._layers:
            active, is_disabled = _selection(layer)
            names = () if is_disabled else [active] if isinstance(active, str) else active
            own = layer["scaling"]
            found |= {places[id(own)][name] for name in names if type(own.get(name)) in NUMBERS}
        return found


class Scalings:
    """A call's scalings in the GPU's memory, and which of them its kernels have read from there."""

    def __init__(self, adapters: Adapters, table: Tensor) -> None:
        self._places, self._values, self._table = adapters.places(), adapters.scalings(), table
        self.read = set[int]()

    def of(self, scaling: dict[str, Any], names: Iterable[str]) -> dict[str, Tensor]:
        own = self._places.get(id(scaling), {})
        places = {name: own.get(name) for name in names if type(scaling[name]) in NUMBERS}
        # Some models scale their LoRAs inside their step.
        if any(at is None or self._values[at] != scaling[name] for name, at in places.items()):
            return {}
        self.read.update(places.values())  # type: ignore[arg-type]
        return {name: self._table[at] for name, at in places.items()}


def scalings_in_memory(layer: Any, names: Iterable[str]) -> dict[str, Tensor]:
    """For a call that may be captured, fp32 tensors that stand for the layer's Python numbers."""
    table = noted(Scalings)
    return {} if table is None else table.of(layer.scaling, names)


def uploaded(scalings: Sequence[float], device: torch.device) -> Tensor:
    """It does not wait for the GPU's earlier work."""
    return torch.tensor(scalings, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
