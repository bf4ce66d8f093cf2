"""Whether a call is one that a recipe understands, as its signature and annotations say."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from torch import Tensor

from ditfuse.runtime.call import KERNEL_DTYPES


class Axes(NamedTuple):
    """Annotates a tensor that is not empty, has a kernel's dtype, and has this range of ranks."""

    least: int
    most: int


Tokens = Annotated[Tensor, Axes(3, 3)]
"""`[B, S, D]`."""
PerSample = Annotated[Tensor, Axes(2, 2)]
"""`[B, D]`."""
Maps = Annotated[Tensor, Axes(4, 5)]
"""`[B, C, H, W]` or `[B, C, T, H, W]`."""
Floats = Annotated[Tensor, Axes(1, 8)]


def first_parameter(method: Any) -> str:
    """The name of that after `self`, if it has one that can be given as a keyword."""
    parameters = [*inspect.signature(method).parameters.values()][1:2] if method else []
    return next((p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD), "")


class Signature:
    """The arguments that a recipe takes after its module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._takes_any_keyword = parameters[-1].kind == inspect.Parameter.VAR_KEYWORD
        self._takes_more = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        parameters = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        positional = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
        self._keywords = frozenset(p.name for p in parameters if p.kind != p.POSITIONAL_ONLY)
        # For each number of positional arguments, the names that must then come as keywords.
        self._missing = [
            tuple(p.name for p in parameters[given:] if p.default is p.empty)
            for given in range(len(positional) + 1)
        ]
        self._tensors: list[tuple[int, str, int, int, bool]] = []
        for place, parameter in enumerate(parameters):
            hint = parameter.annotation
            options = (hint,) if get_origin(hint) is Annotated else get_args(hint)
            for option in options:
                if get_origin(option) is Annotated:
                    least, most = get_args(option)[1]
                    self._tensors.append(
                        (place, parameter.name, least, most, type(None) in options)
                    )

    def mismatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """What the recipe does not understand about a call, if anything."""
        given = len(args)
        if self._takes_more:
            given = min(given, len(self._missing) - 1)
        if given >= len(self._missing):
            return "it was given more arguments than the recipe knows"
        if not (self._keywords.issuperset(kwargs) or self._takes_any_keyword):
            unknown = ", ".join(keyword for keyword in kwargs if keyword not in self._keywords)
            return f"it was given {unknown}, which the recipe does not know"
        for name in self._missing[given]:
            if name not in kwargs:
                return f"it was not given {name}, which the recipe needs"
        for place, name, least, most, optional in self._tensors:
            value = args[place] if place < given else kwargs.get(name)
            if isinstance(value, Tensor):
                if least <= value.ndim <= most and value.dtype in KERNEL_DTYPES and value.numel():
                    continue
            elif optional and value is None:
                continue
            return f"its {name} is empty, or not of a dtype and rank that the recipe knows"
        return None
