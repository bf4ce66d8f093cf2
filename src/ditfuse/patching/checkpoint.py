"""A checkpoint that costs the host little, in the place of the one that diffusers uses by default.

PyTorch's own runs some 35 Python calls for each saved tensor, which is a sixth of a step that
waits for the host. This one builds the same autograd graph, and recomputes just as much.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as pytorchs

from ditfuse.patching.fingerprint import fingerprint_of
from ditfuse.patching.forwards import MARK, Method
from ditfuse.patching.recomputation import saves_through_hooks
from ditfuse.patching.skipping import class_of, is_altered
from ditfuse.runtime.experiment import generators, is_capturing
from ditfuse.runtime.step import current_step, resumed

_FUNCTION = "_gradient_checkpointing_func"
_MAKER, _REVIEWED = "ModelMixin.enable_gradient_checkpointing", ("ee14f013", "9d5d9b60")
_PYTORCHS = pytorchs.checkpoint


class _Enough(Exception):
    """The last tensor has been made again, and the rest of the block is not needed."""


class _Frame:
    """One call of a block. Only the autograd nodes that it has made keep this alive."""

    def __init__(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        device, step = args[0].device, current_step()
        self._block, self._args, self._step = block, args, step.later._replace(memo=step.memo)
        self._versions = self._present_versions()
        self._random = {own: own.get_state() for own in generators(device)}
        self._autocast = functools.partial(
            torch.autocast,
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
            torch.is_autocast_cache_enabled(),
        )
        self._kinds: list[tuple[torch.Size, torch.dtype]] = []
        self._remade: dict[int, Tensor] = {}

    def _present_versions(self) -> list[int]:
        return [x._version for x in self._args if isinstance(x, Tensor) and not x.is_inference()]

    def pack(self, x: Tensor) -> int:
        self._kinds.append((x.shape, x.dtype))
        return len(self._kinds) - 1

    def unpack(self, place: int) -> Tensor:
        if (x := self._remade.pop(place, None)) is None:
            remade = dict(enumerate(self._recompute()))
            x, self._remade = remade.pop(place), remade
        return x

    def _recompute(self) -> list[Tensor]:
        if self._present_versions() != self._versions:
            raise RuntimeError(
                f"an input of a checkpointed {type(self._block).__name__} has been modified by an "
                "inplace operation since its forward pass"
            )
        remade, count = list[Tensor](), len(self._kinds)

        def keep(x: Tensor) -> Tensor:
            remade.append(x := x.detach() if x.requires_grad else x)
            if len(remade) == count:
                raise _Enough
            return x

        present = {own: own.get_state() for own in self._random}
        try:
            _set_states(self._random)
            hooks = saved_tensors_hooks(keep, lambda x: x)
            with contextlib.suppress(_Enough), torch.enable_grad(), self._autocast(), hooks:
                resumed(self._step, self._block, *self._args)
        finally:
            _set_states(present)
        if [(x.shape, x.dtype) for x in remade] != self._kinds:
            raise pytorchs.CheckpointError(
                f"a checkpointed {type(self._block).__name__} saves other tensors when it is "
                "recomputed than in its forward pass"
            )
        return remade


def _set_states(states: dict[torch.Generator, Tensor]) -> None:
    for generator, state in states.items():
        generator.set_state(state)


def _is_usual(block: nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether nothing is there that PyTorch's checkpoint might treat in a way of its own."""
    step = current_step()
    if not (step.fusing and torch.is_grad_enabled() and MARK in getattr(block, "__dict__", ())):
        return False
    is_watched = saves_through_hooks() or torch._C._len_torch_dispatch_stack()
    return (
        not (is_watched or pytorchs.checkpoint is not _PYTORCHS)
        and type(block) is class_of(block)
        and not (block._compiled_call_impl or is_altered(block))
        and isinstance(next(iter(args), None), Tensor)
        and not is_capturing(args[0].device)
    )


def _checkpoint(stock: Method, block: nn.Module, *args: Any) -> Any:
    if torch.compiler.is_compiling() or not _is_usual(block, args):
        return stock(block, *args)
    frame = _Frame(block, args)
    with saved_tensors_hooks(frame.pack, frame.unpack):
        return block(*args)


@functools.cache
def _is_default(code: CodeType, module: str) -> bool:
    is_diffusers = code.co_name == _FUNCTION and module.startswith("diffusers.")
    return is_diffusers and fingerprint_of(sys.modules[module], [_MAKER]) in _REVIEWED


def take_over(modules: Iterable[nn.Module]) -> None:
    for own in map(vars, modules):
        function = own.get(_FUNCTION)
        if type(function) is FunctionType and _is_default(function.__code__, function.__module__):
            own[_FUNCTION] = functools.partial(_checkpoint, function)


def give_back(module: nn.Module) -> None:
    function = vars(module).get(_FUNCTION)
    if getattr(function, "func", None) is _checkpoint:
        vars(module)[_FUNCTION] = function.args[0]  # type: ignore[union-attr]
