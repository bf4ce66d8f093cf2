"""The one place that decides whether a device gets kernels or the PyTorch reference."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from ditfuse.runtime.call import Result
from ditfuse.runtime.guards import allocator, picker
from ditfuse.runtime.launch import Launch, Launches, ceil_div, variant
from ditfuse.runtime.step import current_step, valid_backend, within

_OLDEST_GPU = (8, 0)  # The first with bf16.


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Choose how ops run in this thread or task. The default comes from `DITFUSE_BACKEND`.

    `"auto"` picks by each tensor's device. `"torch"` always takes the reference. `"triton"` runs
    the kernel, without a self-check, or raises with the reason; under `TRITON_INTERPRET=1` it works
    on CPU tensors.
    """
    return within(backend=valid_backend(name, "backend"))


def is_disabled() -> bool:
    return os.environ.get("DITFUSE_DISABLE") == "1"


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _triton_failure() -> str | None:
    try:
        from ditfuse.runtime import compiler

        if not interpreting():
            compiler.start()
    except Exception as error:  # Triton has no error type for a broken installation.
        reason = f"Triton cannot start ({type(error).__name__}: {error})"
        warnings.warn(f"ditfuse runs its ops in PyTorch: {reason}", RuntimeWarning, stacklevel=2)
        return reason
    return None


def obstacle(device: torch.device, mode: str) -> str | None:
    """Why no kernel can run on `device` under the backend `mode`, if none can."""
    if mode == "torch":
        return "the backend is set to 'torch'"
    if interpreting():
        if device.type != "cpu" or mode != "triton":
            return f"the tensors are on {device.type}, and Triton is set to interpret"
    elif device.type != "cuda":
        return f"the tensors are on {device.type}, and the kernels need a CUDA or ROCm GPU"
    elif torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "the GPU is older than compute capability 8.0"
    return _triton_failure()


def _bind_in_turn(launches: Launches, device: torch.device) -> Callable[[Sequence[int]], None]:
    """The scratch buffers are parts of one allocation, each aligned for any vector."""
    steps = [(bind(launch, device), picker(places)) for launch, places in launches.steps]
    *offsets, size = accumulate((256 * ceil_div(4 * n, 256) for n in launches.scratch), initial=0)
    allocate = allocator(Result((size,), torch.uint8), device)

    def launcher(addresses: Sequence[int]) -> None:
        addresses = [*addresses]
        if size:
            scratch = allocate()
            addresses += map(scratch.data_ptr().__add__, offsets)
        for place, skipped in launches.further:
            addresses.append(addresses[place] + skipped)
        for run, pick in steps:
            run(pick(addresses))

    return launcher


def bind(launch: Launch | Launches, device: torch.device) -> Callable[[Sequence[int]], None]:
    """A function that runs `launch` on `device`, given the present operands' addresses."""
    if isinstance(launch, Launches):
        return _bind_in_turn(launch, device)
    if take := current_step().divert:
        take(launch)
        return lambda addresses: None
    if interpreting():
        from ditfuse.runtime import interpreter

        return interpreter.bind(launch, device)
    from ditfuse.runtime import compiler

    return compiler.bind(launch, device)


def build_jobs(launch: Launch, device: torch.device) -> list[Callable[[], object]]:
    """Work for other threads, after which `bind` finds all that it needs in Triton's cache."""
    if interpreting():
        return []
    from ditfuse.runtime import compiler

    return compiler.build_jobs(device.index, *variant(launch))
