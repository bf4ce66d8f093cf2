"""Runs launches on CPU tensors in Triton's interpreter, corrected to round as a GPU does.

Left alone, the interpreter truncates to bf16, does bf16 arithmetic on the raw bits, rounds twice in
`fma` and has no math library. Its `exp`, `exp2` and `rsqrt` remain the CPU's, and its matrix
products are more exact than a GPU's.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ditfuse.runtime.compiler import TYPE_NAMES, Launcher
from ditfuse.runtime.launch import Integer, Launch, Operand

_one_at_a_time = threading.Lock()  # The interpreter keeps the running program in globals.


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """fp32 a·b + c, rounded once."""
    product = a.astype(np.float64) * b
    total = product + c
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    # Rounding an inexact sum to its odd neighbour makes the second rounding harmless.
    to_odd = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(to_odd, np.nextafter(total, lost * np.inf), total).astype(np.float32)


def _is_bf16(handle: Any) -> bool:
    return bool(handle.dtype.scalar.is_bf16())


def _widened(handle: Any) -> Any:
    if not _is_bf16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _bf16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _check_index(builder: Any, condition: Any, message: str) -> None:
    """Kernels assert nothing else."""
    if not condition.data.all():
        raise IndexError(message)


def _correct_arithmetic() -> None:
    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    rounding = InterpreterBuilder.create_fp_to_fp

    def exact_cast(builder: Any, source: Any, target: Any) -> Any:
        source = _widened(source)
        return _bf16(source.data) if target.scalar.is_bf16() else cast(builder, source, target)

    def exact_rounding(builder: Any, source: Any, target: Any, mode: Any) -> Any:
        if not target.scalar.is_fp8e4nv():
            return rounding(builder, source, target, mode)
        values = torch.from_numpy(np.array(source.data)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(values.view(torch.uint8).numpy(), tl.float8e4nv)

    def exact_binary(builder: Any, a: Any, b: Any, function: Callable[..., np.ndarray]) -> Any:
        result = binary(builder, _widened(a), _widened(b), function)
        if result.data.dtype == bool:  # The interpreter would give it the operands' type.
            return TensorHandle(result.data, tl.int1)
        return _bf16(result.data) if _is_bf16(a) else result

    def exact_dot(builder: Any, a: Any, b: Any, total: Any, *precision: object) -> Any:
        product = _widened(a).data.astype(np.float64) @ _widened(b).data.astype(np.float64)
        return TensorHandle((product + total.data).astype(np.float32), tl.float32)

    InterpreterBuilder.create_fp_to_fp = exact_rounding
    InterpreterBuilder.create_assert = _check_index
    InterpreterBuilder.create_dot = exact_dot
    InterpreterBuilder.cast_impl = exact_cast
    InterpreterBuilder.binary_op = exact_binary
    InterpreterBuilder.get_bf16 = lambda _, value: _bf16([value])
    InterpreterBuilder.create_fma = lambda _, a, b, c: TensorHandle(
        fma(a.data, b.data, c.data), tl.float32
    )
    libdevice.exp = lambda x: tl.exp(x)
    libdevice.fast_dividef = lambda a, b: a / b


def _skip_wasted_work() -> None:
    """Most of the time would go to unused overflow checks, and to redirecting `tl` in each call."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False, debug=True)
    redirect = interpreter._patch_lang
    call = interpreter.InterpretedFunction.__call__
    redirected: set[object] = set()

    def nested_call(function: Any, *args: object, **kwargs: object) -> Any:
        if not _one_at_a_time.locked():
            return call(function, *args, **kwargs)
        if function.fn.__module__.startswith("triton") and function not in redirected:
            redirected.add(function)
            redirect(function.fn)  # Triton's own helpers use `tl.core`, which a launch leaves out.
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = nested_call


def _allow_run_time_loop_bounds() -> None:
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    redirect = interpreter._patch_lang_tensor

    def corrected(tensor: Any, *scope: object) -> None:
        redirect(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = corrected


_correct_arithmetic()
_allow_run_time_loop_bounds()
_skip_wasted_work()


def _scalar(value: float, dtype: str, type_name: str) -> Any:
    triton_type = tl.str_to_ty(type_name, None)
    return tl.tensor(TensorHandle(np.array([value], dtype), triton_type), triton_type)


def _argument(argument: object) -> Any:
    """The argument with the type that it has in a compiled kernel."""
    if isinstance(argument, tuple):
        return tuple(map(_argument, argument))
    if isinstance(argument, Integer):
        return _scalar(argument.value, f"int{argument.bits}", f"i{argument.bits}")
    if isinstance(argument, float):
        return _scalar(argument, "float32", "fp32")
    return argument


def _operand(operand: Operand, address: int) -> tuple[Any, Any]:
    pointer, strides = operand
    return _scalar(address, "uint64", "*" + TYPE_NAMES[pointer.dtype]), _argument(strides)


def bind(launch: Launch, device: torch.device) -> Launcher:
    """As `compiler.bind`."""

    def launcher(addresses: Sequence[int]) -> None:
        address = iter(addresses)
        operands = [operand and _operand(operand, next(address)) for operand in launch.operands]
        with _one_at_a_time, np.errstate(all="ignore"):
            try:
                launch.kernel[(launch.programs,)](*operands, *_argument(launch.arguments))
            except InterpreterError as error:
                if type(error.__cause__) is IndexError:
                    raise error.__cause__ from None
                raise

    return launcher
