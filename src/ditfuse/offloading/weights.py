"""Finds a model's repeated blocks and their tensors, and says where a tensor lies."""

import functools
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

Place = tuple[int, torch.dtype, torch.Size, tuple[int, ...]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PLAIN = ("Tensor", "Parameter", "GGUFParameter")


def as_memory(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """No subclass, autograd or inference mode has a say in what it does to tensors."""

    @functools.wraps(function)
    def plainly(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch._C.DisableTorchFunction(), torch._C._InferenceMode(False):
            torch._C._set_grad_enabled(False)  # The end of that mode restores this too.
            return function(*args, **kwargs)

    return plainly


def place(tensor: Tensor) -> Place:
    """Tied weights have the same."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def is_movable(tensor: Tensor) -> bool:
    """Whether it is nothing but its memory, so that it moves with its `data`."""
    is_strided = tensor.layout is torch.strided and not tensor.is_quantized
    return type(tensor).__name__ in _PLAIN and is_strided and not tensor.is_meta


def inside(tensor: Any) -> list[Tensor]:
    """The tensors that a quantised weight of torchao is made of. Other kinds have none."""
    if not type(tensor).__module__.startswith("torchao."):
        return []
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def tensors_of(module: nn.Module, without: Container[nn.Module] = ()) -> list[Tensor]:
    """All parameters and buffers below it and all inside those, except below the given modules."""
    found: list[Any] = []
    for own in modules_of(module, without):
        found += own._parameters.values()
        found += own._buffers.values()
    found = [tensor for tensor in found if tensor is not None]
    for tensor in found:
        if type(tensor) is not nn.Parameter:
            found += inside(tensor)
    return found


def modules_of(module: nn.Module, without: Container[nn.Module] = ()) -> list[nn.Module]:
    found, seen = [module], {module, None}
    for parent in found:
        for child in parent._modules.values():
            if child not in seen and child not in without:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def size_of(module: nn.Module, without: Container[nn.Module] = ()) -> int:
    return sum(tensor.nbytes for tensor in set(tensors_of(module, without)) if is_movable(tensor))


def has_diffusers_hook(module: nn.Module, name: str) -> bool:
    return name in getattr(vars(module).get("_diffusers_hook"), "hooks", ())


def _repeated(parent: nn.Module) -> set[nn.Module]:
    """The members of a list that are made of layers, and are alone in it or have their like."""
    if not isinstance(parent, (nn.ModuleList, nn.Sequential)):
        return set()
    counts = Counter(map(type, parent))
    members = (own for own in parent if own is not None and own._modules)
    called = (own for own in members if not isinstance(own, (nn.ModuleList, nn.ModuleDict)))
    return {own for own in called if counts[type(own)] > 1 or len(parent) == 1}


def blocks_of(model: nn.Module, around: tuple[nn.Module, ...] = ()) -> list[nn.Module]:
    """In order. One that mostly consists of blocks itself, as a UNet's level does, is opened."""
    found, repeated = [], _repeated(model)
    for child in model.children():
        if child not in around:
            inner = blocks_of(child, (*around, model))
            is_block = child in repeated and 2 * sum(map(size_of, inner)) < size_of(child)
            found += [child] if is_block else inner
    return [*dict.fromkeys(found)]
