"""The one place that decides whether a device gets kernels or the PyTorch reference."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch

from ditfuse.runtime.launch import Launch, Launches, variant

_BACKENDS = ("auto", "triton", "torch")
_OLDEST_GPU = (8, 0)  # The first with bf16.


def _valid(name: str, source: str) -> str:
    if name not in _BACKENDS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(_BACKENDS)}")
    return name


_DEFAULT = _valid(os.environ.get("DITFUSE_BACKEND") or "auto", "DITFUSE_BACKEND")
current_backend = ContextVar("ditfuse_backend", default=_DEFAULT)
must_be_exact = ContextVar("ditfuse_exact", default=True)
"""Whether "auto" runs only kernels that pass the self-check. `patch(exact=False)` clears it."""

_warned_of: set[str] = set()
_diversion: ContextVar[Callable[[Launch], None] | None] = ContextVar("ditfuse_to", default=None)


class LoadError(RuntimeError):
    """A kernel cannot be compiled or loaded. The arguments: error type, message, cache folder."""

    def __str__(self) -> str:
        kind, message, folder = self.args
        return (
            f"a kernel cannot be built or loaded ({kind}: {message}). If Triton's cache is "
            f"damaged, delete {folder}"
        )

    def warn_once(self) -> str:
        """Warns once for each type of error, and gives the reason for a report."""
        if self.args[0] not in _warned_of:
            _warned_of.add(self.args[0])
            warnings.warn(f"ditfuse runs PyTorch instead: {self}", RuntimeWarning, stacklevel=2)
        return f"the kernel cannot be built or loaded ({self.args[0]})"


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose how ops run in this thread or task. The default comes from `DITFUSE_BACKEND`.

    `"auto"` picks by each tensor's device. `"torch"` always takes the reference. `"triton"` runs
    the kernel, without a self-check, or raises with the reason; under `TRITON_INTERPRET=1` it works
    on CPU tensors.
    """
    token = current_backend.set(_valid(name, "backend"))
    try:
        yield
    finally:
        current_backend.reset(token)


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
    steps = [(bind(launch, device), places) for launch, places in launches.steps]

    def launcher(addresses: Sequence[int]) -> None:
        scratch = [torch.empty(n, dtype=torch.float32, device=device) for n in launches.scratch]
        addresses = [*addresses, *map(torch.Tensor.data_ptr, scratch)]
        for run, places in steps:
            run([addresses[place] for place in places])

    return launcher


def bind(launch: Launch | Launches, device: torch.device) -> Callable[[Sequence[int]], None]:
    """A function that runs `launch` on `device`, given the present operands' addresses."""
    if isinstance(launch, Launches):
        return _bind_in_turn(launch, device)
    if take := _diversion.get():
        take(launch)
        return lambda addresses: None
    if interpreting():
        from ditfuse.runtime import interpreter

        return interpreter.bind(launch, device)
    from ditfuse.runtime import compiler

    return compiler.bind(launch, device)


@contextlib.contextmanager
def diverting(take: Callable[[Launch], None]) -> Iterator[None]:
    """Inside it, `bind` hands each launch to `take`, and no kernel runs."""
    token = _diversion.set(take)
    try:
        yield
    finally:
        _diversion.reset(token)


def build_jobs(launch: Launch, device: torch.device) -> list[Callable[[], object]]:
    """Work for other threads, after which `bind` finds all that it needs in Triton's cache."""
    if interpreting():
        return []
    from ditfuse.runtime import compiler

    return compiler.build_jobs(device.index, *variant(launch))
