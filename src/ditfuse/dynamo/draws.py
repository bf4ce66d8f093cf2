"""Gives a run on the side its random numbers from generators of its own.

Putting the global ones back afterwards would also undo what other threads have drawn meanwhile.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo.nodes import aten

_DRAW_NOTHING_INSIDE = ("aten", "prims", "ditfuse", "_c10d_functional")


class Uncheckable(Exception):
    """Says why no run on the side can stand for the graph's own."""


class PrivateDraws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.generators: dict[torch.device, torch.Generator] = {}

    def _generator(self, device: torch.device) -> torch.Generator:
        device = torch.empty(0, device=device).device
        return self.generators.setdefault(device, torch.Generator(device).manual_seed(0))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        devices = (x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if op.namespace not in _DRAW_NOTHING_INSIDE and not types:
            with self:  # So that it sees what the operator's own kernel calls.
                backend = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
                return op.redispatch(backend, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args)) | kwargs
        if "generator" in names:
            return op(**given | {"generator": self._generator(device)})
        if op.__name__.startswith("rand"):
            return op.overloadpacket(*args, **kwargs, generator=self._generator(device))
        if op is aten.native_dropout.default and given["train"] is not False:
            kept = torch.empty_like(args[0], dtype=torch.bool)
            kept.bernoulli_(1 - given["p"], generator=self._generator(device))
            return args[0] * kept, kept
        if given.get("dropout_p") or (given.get("dropout") and given.get("train")):
            raise Uncheckable(f"{op.__name__} can draw from the global generator only")
        return op(*args, **kwargs)
