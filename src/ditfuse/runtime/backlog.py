"""Lets a model's step go on while its new kernels compile side by side.

Nobody knows which kernels a step needs until it asks for them. So PyTorch computes the first few
calls of each, with the same bits. All are compiled and checked by the time the step returns.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from ditfuse.runtime import choice, selfcheck, trial
from ditfuse.runtime.call import Call, Plan, Probe, tensors_of
from ditfuse.runtime.errors import LoadError
from ditfuse.runtime.experiment import Postponed, apart, is_capturing
from ditfuse.runtime.launch import Launch, variant
from ditfuse.runtime.step import current_step, within

COMPILING = "its kernel is being compiled"
PATIENCE = 8
"""After so many calls of one kernel, the blocks are repeating and bring no new ones."""

_met: set[object] = set()
"""The kernels that a backlog has finished with, whatever came of them."""


class _Check:
    """A self-check that waits for its kernel. Its stand-in holds no memory meanwhile."""

    def __init__(self, call: Call, outs: Sequence[Tensor], plan: Plan) -> None:
        self._call, self._outs, launch = trial.stand_in(call, outs, plan)
        self._plan = plan._replace(launch=launch)
        tensors = [t for t in (*tensors_of(self._call), *self._outs) if t is not None]
        self._sizes = [(t.untyped_storage(), t.untyped_storage().nbytes()) for t in tensors]
        for storage, _ in self._sizes:
            storage.resize_(0)

    def run(self) -> None:
        """The self-check keeps its verdict. An error comes up again at the kernel's next call."""
        with contextlib.suppress(LoadError, Postponed, torch.OutOfMemoryError):
            for storage, size in self._sizes:
                storage.resize_(size)
            with torch.cuda.device_of(self._call[0]):
                selfcheck.failure(self._call, self._outs, self._plan)


class Backlog:
    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._builds: dict[object, list[Future[object]]] = {}
        self._calls = Counter[object]()
        self._checks: dict[object, _Check] = {}

    def postpones(self, call: Call, outs: Sequence[Tensor], plan: Plan) -> bool:
        """Whether PyTorch is to compute this call. If not, its kernel is ready to be loaded."""
        assert plan.launch is not None
        device = call[0].device
        kernel = variant(plan.launch), device
        if kernel in _met or is_capturing(device):
            return False
        if not all(isinstance(doubt, Probe) for doubt in plan.doubts):
            return False
        self._calls[kernel] += 1
        with contextlib.suppress(torch.OutOfMemoryError):
            if self._calls[kernel] == 1:
                self._start(plan, device)
            tally = current_step().tally
            # The first op waits, so that even a tiny model's first step reports fused calls.
            if tally and tally.fused and self._calls[kernel] <= PATIENCE:
                check = kernel, tuple(plan.doubts), min(trial.elements(outs), trial.ELEMENTS)
                self._checks[check] = self._checks.get(check) or _Check(call, outs, plan)
                return True
        self.finish()
        return False

    def _start(self, plan: Plan, device: torch.device) -> None:
        """The probes show their kernels by running, with launches that do nothing."""

        def build(launch: Launch) -> None:
            pool = self._pool = self._pool or ThreadPoolExecutor()
            if (key := (variant(launch), device)) not in self._builds:
                self._builds[key] = [pool.submit(job) for job in choice.build_jobs(launch, device)]

        with within(divert=build), apart(device):
            assert plan.launch is not None
            choice.bind(plan.launch, device)
            for probe in selfcheck.unsettled(plan.doubts, device):
                probe.matches.run(device, *probe.question)

    def finish(self) -> None:
        """Waits for all kernels that were asked for so far, and checks them."""
        if self._builds:
            wait([job for jobs in self._builds.values() for job in jobs])
        while self._checks:
            self._checks.popitem()[1].run()
        _met.update(self._calls)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def compiling_side_by_side() -> Iterator[None]:
    with contextlib.closing(Backlog()) as backlog, within(backlog=backlog):
        yield
        backlog.finish()
