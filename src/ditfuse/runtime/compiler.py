"""Compiles and launches kernels. Only this file and `interpreter` touch Triton's internals.

Triton's own launcher inspects every argument on every call and specialises on lengths. A `Launch`
already says what to specialise on, so it is compiled directly and its arguments are packed once.
"""

import copy
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from ditfuse.runtime.errors import LoadError
from ditfuse.runtime.launch import VECTOR_BYTES, Integer, Launch, Pointer, variant

Launcher = Callable[[Sequence[int]], None]

_loading = threading.Lock()  # If two threads loaded a kernel, the cache would keep only one.

# Triton 3.6 builds a C launcher for each signature. Other versions take the general path below.
_HAS_C_LAUNCHERS = triton.__version__.startswith("3.6.") and not torch.version.hip

TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def start() -> None:
    """Raises if Triton cannot drive a GPU here, as when there is no C compiler."""
    triton.runtime.driver.active.get_current_target()


def _source(kernel: Any, arguments: tuple[object, ...]) -> Any:
    constants: dict[tuple[int, ...], object] = {}
    attributes: dict[tuple[int, ...], list[list[object]]] = {}

    def type_of(argument: object, path: tuple[int, ...]) -> object:
        if isinstance(argument, tuple):
            return tuple(type_of(item, (*path, place)) for place, item in enumerate(argument))
        if isinstance(argument, Pointer):
            name, multiple = "*" + TYPE_NAMES[argument.dtype], VECTOR_BYTES * argument.aligned
        elif isinstance(argument, Integer):
            name, multiple = f"i{argument.bits}", argument.multiple_of
        elif argument is float:
            return "fp32"
        else:
            constants[path] = argument
            return "constexpr"
        if multiple > 1:
            attributes[path] = [["tt.divisibility", multiple]]
        return name

    types = (type_of(argument, (place,)) for place, argument in enumerate(arguments))
    return ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, attributes)


def build(kernel: Any, warps: int, arguments: tuple[object, ...], target: Any = None) -> Any:
    """Compiles a variant for `target`, which needs no GPU, or for the current device."""
    # Fusion would merge a multiply, its rounding and an add into one instruction.
    options = {"num_warps": warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    # Only `debug` keeps a kernel's assertions.
    return triton.compile(_source(kernel, arguments), target, options | {"debug": True})


def build_jobs(
    device: int, kernel: Any, warps: int, arguments: tuple[object, ...]
) -> list[Callable[[], object]]:
    """They fill Triton's cache. Any error comes up again when the kernel is loaded."""

    def machine_code() -> None:
        with torch.cuda.device(device):
            build(kernel, warps, arguments)

    def launcher() -> None:
        triton.runtime.driver.active.launcher_cls(_source(kernel, arguments), None)

    return [machine_code, launcher] if _HAS_C_LAUNCHERS else [machine_code]


def check_whole(binary: bytes) -> None:
    """A driver can crash on a truncated ELF file, whose tables of contents come last."""
    if len(binary) >= 64:
        programs, sections, _, _, *tables = struct.unpack_from("<QQIH4H", binary, 32)
        if len(binary) >= max(programs + tables[0] * tables[1], sections + tables[2] * tables[3]):
            return
    raise ValueError("its machine code is truncated")


# No kernel is ever dropped, because a CUDA graph may still need it. New lengths add none.
@functools.cache
def loaded_kernel(device: int, kernel: Any, warps: int, arguments: tuple[object, ...]) -> Any:
    """The variant, ready to launch on the current device, or a `LoadError` that says why not."""
    try:
        with ThreadPoolExecutor(1) as pool:
            for job in build_jobs(device, kernel, warps, arguments)[1:]:
                pool.submit(job)  # The C compiler takes half as long as the kernel's.
            compiled = build(kernel, warps, arguments)
        check_whole(compiled.kernel)
        compiled._init_handles()  # Triton would load it lazily, and keep it if that is interrupted.
    except Exception as error:  # A broken cache or an unknown chip can raise nearly any type.
        cause = " ".join(str(error).split())[:200]
        return LoadError(type(error).__name__, cause, triton.knobs.cache.dir)
    return compiled


def _value(argument: object) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_value, argument))
    return argument.value if isinstance(argument, Integer) else argument


def bind(launch: Launch, device: torch.device) -> Launcher:
    """A function that launches on the current stream, given the present operands' addresses.

    `device` must be the current one, then and now.
    """
    index, current_stream = device.index, torch._C._cuda_getCurrentRawStream
    with _loading:
        compiled = loaded_kernel(index, *variant(launch))
    if isinstance(compiled, LoadError):
        raise copy.copy(compiled)  # The cached one would hold this call's tensors in its traceback.
    run, programs, header = compiled.run, launch.programs, [compiled.function]
    if _HAS_C_LAUNCHERS:
        # Skips a wrapper that only adds these: no cooperative or dependent launch, and no scratch.
        run, header = run.launch, [*header, False, False, None, None]
    header += [compiled.packed_metadata, None, None, None]  # No launch metadata and no hooks.
    arguments = _value(launch.arguments)
    strides = [_value(item[1]) for item in launch.operands if item]
    present = itertools.count()
    # Spreads the present operands, followed by None, over the kernel's parameters.
    spread = itemgetter(*(next(present) if item else -1 for item in launch.operands))

    def launcher(addresses: Sequence[int]) -> None:
        operands = spread((*zip(addresses, strides), None))
        run(programs, 1, 1, current_stream(index), *header, *operands, *arguments)

    return launcher
