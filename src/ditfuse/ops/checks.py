"""Argument checks that the ops share. A message names the argument, its value and what was due."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ditfuse.runtime.call import KERNEL_DTYPES

MISALIGNED_GRADIENT = "PyTorch takes a misaligned gradient through a norm in another order"


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (*KERNEL_DTYPES, torch.float64):
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected bfloat16, float16 or float32")


def check_axes(name: str, tensor: Tensor, least: int) -> None:
    check_tensor(name, tensor)
    if tensor.dim() < least:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {least} or more axes")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size == due or size == 1 for size, due in pairs)


def check_broadcast(name: str, tensor: Tensor, target: Sequence[int]) -> None:
    if not broadcasts(tensor.shape, target):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected one that broadcasts to {list(target)}"
        )


def out_pair(out: object) -> Sequence[Tensor | None]:
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; expected a pair of tensors")
    return out


def dtype_reason(operands: Iterable[object]) -> str | None:
    """Why no kernel can compute with these operands, if none can."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand.dtype not in KERNEL_DTYPES:
            return f"the kernels have no {str(operand.dtype).removeprefix('torch.')}"
    return None


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def check_integers(*values: object) -> None:
    for value in values:
        if not isinstance(value, (int, torch.SymInt)) and not hasattr(value, "__index__"):
            raise TypeError(f"a position is {value!r}; expected an integer")


def is_misaligned(tensor: Tensor) -> bool:
    """Whether PyTorch's norms would read it where it lies, but not four elements at a time."""
    return tensor.is_contiguous() and tensor.data_ptr() % (4 * tensor.element_size()) != 0


def in_order(tensor: Tensor | None) -> bool:
    """Whether an elementwise result that follows its layout is contiguous."""
    if tensor is None or tensor.is_contiguous():
        return True
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if stride and size > 1]
    return strides == sorted(strides, reverse=True)
