"""`@experiment`: a comparison with PyTorch that runs once, and whose verdict is kept.

A verdict holds for one device, one question, and the settings under which it was reached.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ditfuse.runtime import memory, settings

Verdict = TypeVar("Verdict")

CAPTURING = "it cannot be checked while a CUDA graph is captured; run one step before"
NO_MEMORY = "there was no memory to check it"
MOST_VERDICTS = 4096


class Postponed(Exception):
    """Says why there is no verdict now. That says nothing of the next call."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """No autograd, tracer or transform around the caller sees an experiment's work."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.no_grad(), no_autocast, _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


class Experiment(Generic[Verdict]):
    """`run(device, *question, **materials)`. The materials must not change the verdict.

    No verdict is None.
    """

    def __init__(self, run: Callable[..., Verdict], depends_on: settings.Reader) -> None:
        self.run, self._depends_on = run, depends_on
        self.verdicts: dict[Hashable, Verdict] = {}
        self._one_at_a_time = threading.RLock()

    def known(self, device: torch.device, *question: Hashable) -> Verdict | None:
        return self.verdicts.get((device, question, self._depends_on()))

    def __call__(self, device: torch.device, *question: Hashable, **materials: Any) -> Verdict:
        if (verdict := self.known(device, *question)) is not None:
            return verdict
        with self._one_at_a_time:
            verdict = self.known(device, *question)  # Another thread may have just run it.
            return self.anew(device, *question, **materials) if verdict is None else verdict

    def anew(self, device: torch.device, *question: Hashable, **materials: Any) -> Verdict:
        """Runs it, whatever is known, or raises `Postponed`."""
        if is_capturing(device):
            raise Postponed(CAPTURING)
        with self._one_at_a_time:
            conditions, shortages = self._depends_on(), memory.shortages(device)
            try:
                with apart(device):
                    verdict = self.run(device, *question, **materials)
            except RuntimeError as error:  # cuDNN raises a plain one if no workspace fits.
                if isinstance(error, torch.OutOfMemoryError):
                    shortages = -1
                elif memory.shortages(device) == shortages:
                    raise
            if memory.shortages(device) != shortages:
                raise Postponed(NO_MEMORY)
            if self._depends_on() != conditions:  # Most settings are shared by all threads.
                raise Postponed("PyTorch's settings changed while it was checked")
            if len(self.verdicts) >= MOST_VERDICTS:
                del self.verdicts[next(iter(self.verdicts))]
            self.verdicts[device, question, conditions] = verdict
            return verdict


def experiment(
    depends_on: settings.Reader,
) -> Callable[[Callable[..., Verdict]], Experiment[Verdict]]:
    """Decorates a function of a device and a question, whose answer only running it can give."""
    return functools.partial(Experiment, depends_on=depends_on)


def generators(device: torch.device) -> list[torch.Generator]:
    """The default ones from which work on that device may draw."""
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]
