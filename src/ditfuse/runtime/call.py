"""What an op tells the runtime about one call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ditfuse.runtime.launch import Launch


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    may_overwrite: tuple[str, ...]
    """The inputs that `out=` may coincide with."""


class Probe(NamedTuple):
    """A self-check: `function(device, *arguments)` says whether a stage has PyTorch's bits."""

    stage: str
    function: Callable[..., bool]
    arguments: tuple[object, ...]


class Plan(NamedTuple):
    launch: Launch | None
    """Its operands are the call's tensors, then its outputs. None: only in parts, for a doubt."""
    doubts: Sequence[Probe | str] = ()
    """Probes to pass for exact bits, and reasons why this input cannot have them."""
    in_parts: Callable[[Any, Sequence[Tensor]], None] | None = None
    """Runs a call around its doubtful stages, keeping the rest fused."""


class Call(Protocol):
    """A NamedTuple of tensors or None, followed by hashable options."""

    def __getitem__(self, index: Any, /) -> Any: ...

    def __iter__(self) -> Iterator[Any]: ...

    def labels(self) -> Sequence[str]:
        """The caller's names for the tensors."""

    def check(self) -> list[Result]:
        """Raises on invalid input."""

    def reference(self) -> list[Tensor]:
        """The specification, in plain PyTorch."""

    def plan(self, outs: Sequence[Tensor]) -> Plan | str:
        """How a kernel computes this call, or why none does."""
