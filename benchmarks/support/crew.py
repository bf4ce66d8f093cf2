"""Several processes build and warm up a case each, and whichever times one stops the others."""

import contextlib
import fcntl
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch

_CREW = "BENCHMARK_CREW"
"""In its processes: the id of the one that started them, and the file that they lock."""
_IDLE_SECONDS = 7e-4  # A tiny kernel takes longer if it has to wait for another process's turn.
_IDLE_IN_A_ROW = 12
_MOST_PROBES = 2000


class Job(NamedTuple):
    name: str
    work: Callable[[], Any]
    nbytes: float
    """What it is expected to reserve on the GPU."""


def side_by_side(jobs: list[Job], workers: int, room: float) -> Iterator[tuple[str, Future[Any]]]:
    """Each job as it ends. They start in their order, as far as their memory fits the `room`."""
    waiting, running = [*jobs], dict[Future[Any], Job]()
    with (
        tempfile.NamedTemporaryFile() as lock,
        mock.patch.dict(os.environ, {_CREW: f"{os.getpid()} {lock.name}"}),
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        while waiting or running:
            for job in [*waiting]:
                fits = job.nbytes + sum(own.nbytes for own in running.values()) <= room
                if not running or (fits and len(running) < workers):
                    running[pool.submit(job.work)] = job
                    waiting.remove(job)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future).name, future


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """No other case uses the host or the GPU meanwhile."""
    if _CREW not in os.environ:
        yield
        return
    leader, path = os.environ[_CREW].split(" ", 1)
    with open(path) as lock, mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        fcntl.flock(lock, fcntl.LOCK_EX)
        del os.environ[_CREW]  # It may be nested.
        own = psutil.Process()
        kin = own, *own.parents(), *own.children(recursive=True)
        for other in set(psutil.Process(int(leader)).children(recursive=True)).difference(kin):
            stack.callback(_unless_gone, other.resume)
            _unless_gone(other.suspend)
        if torch.cuda.is_available():
            _wait_for_an_idle_gpu()
        yield


def _unless_gone(signal: Callable[[], None]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        signal()


def _wait_for_an_idle_gpu() -> None:
    """What a stopped process has queued still runs."""
    probe, in_a_row = torch.zeros(1, device="cuda"), 0
    for _ in range(_MOST_PROBES):
        time.sleep(_IDLE_SECONDS)
        start = time.perf_counter()
        probe.zero_()
        torch.cuda.synchronize()
        in_a_row = in_a_row + 1 if time.perf_counter() - start < _IDLE_SECONDS else 0
        if in_a_row == _IDLE_IN_A_ROW:
            return
    raise RuntimeError("the GPU does not become idle")
