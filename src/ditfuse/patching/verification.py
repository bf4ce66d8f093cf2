"""`verify`: a user's own call, run stock and patched, and compared."""

import contextlib
import copy
import dataclasses
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ditfuse.patching import search
from ditfuse.patching.forwards import GRAPHS, MARK
from ditfuse.patching.patcher import patch, unpatch
from ditfuse.patching.replay.graphs import Graphs
from ditfuse.patching.reporting import Report, report
from ditfuse.runtime.buffers import copy_of
from ditfuse.runtime.choice import interpreting
from ditfuse.runtime.evidence import agree
from ditfuse.runtime.overlap import is_plain
from ditfuse.runtime.step import counting
from ditfuse.runtime.tally import Tally


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` has found. Print it."""

    identical: bool
    stock_seconds: float
    patched_seconds: float
    report: Report
    """Of the patched calls alone."""
    stock_repeats: bool
    """Whether two stock calls were identical."""
    interpreted: bool = False
    """Kernels ran on a CPU, in Triton's interpreter."""

    def __str__(self) -> str:
        stock, patched = self.stock_seconds, self.patched_seconds
        lines = [
            f"Identical: {'yes' if self.identical else 'NO'}",
            f"Stock {stock:.3f} s, patched {patched:.3f} s: {stock / patched:.2f} × as fast",
        ]
        if not self.identical:
            lines.append(self.blame())
        if not self.report.fused:
            lines.append("No kernel ran, so this says nothing about the kernels.")
        return "\n".join([*lines, str(self.report)])

    def blame(self) -> str:
        if self.stock_repeats and self.interpreted:
            return "The kernels follow a GPU's arithmetic, and stock has used this CPU's own."
        if self.stock_repeats:
            return "Stock repeats itself, so the difference is ditfuse's. Please report it."
        return "Stock differs from itself too, so this call cannot be compared."


def verify(target: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Calls a pipeline or model stock and patched, warm and from one random state, and compares.

    It keeps the options of a target that is patched already, and leaves it as it was. What is
    compiled with our backend is compared with its eager code.
    """
    generators = [g for g in tree_leaves((args, kwargs)) if isinstance(g, torch.Generator)]

    def fresh(item: object) -> object:
        """A call may write to its arguments."""
        return copy_of(item) if isinstance(item, Tensor) and is_plain(item) else item

    def call(label: str) -> Any:
        own_args, own_kwargs = tree_map(fresh, (args, kwargs))
        return target(*own_args, **own_kwargs)

    return side_by_side(target, call, generators)


def side_by_side(
    target: Any, call: Callable[[str], Any], generators: list[torch.Generator]
) -> Verification:
    """`call` is told "warm-up", "stock" or "patched", and returns what must be identical."""

    def run(label: str) -> tuple[list[object], float]:
        with _same_randomness(generators), _same_attributes(target), torch.no_grad():
            start, result = now(), call(label)
            seconds = now() - start
        return [*_contents(result)], seconds

    with counting() as tally:
        if _holds_compiled_code(target):
            run("warm-up")
    compiled = tally.graphs > 0
    holders = _holders(target, compiled)
    with (
        _as_stock(holders),
        torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext(),
    ):
        (first, _), (stock, stock_seconds) = run("warm-up"), run("stock")
    if not any(isinstance(item, Tensor) for item in stock):
        raise TypeError("the call returned no tensor, array or picture that could be compared")
    stock_repeats = agree(first, stock)
    del first
    with _as_patched(target, holders) as has_graphs, counting() as tally:
        verdicts = [agree(run("warm-up")[0], stock) for _ in range(1 + has_graphs)]
        patched, patched_seconds = run("patched")
        counts = report(target) if holders else Report(0, {})
    if compiled:  # A patch does not count what runs in a compile of its whole model.
        counts = dataclasses.replace(
            counts, fused=tally.fused, reasons={**tally.reasons, **counts.unpatched}
        )
    identical = all(verdicts) and agree(patched, stock)
    interpreted = interpreting() and counts.fused > 0
    return Verification(
        identical, stock_seconds, patched_seconds, counts, stock_repeats, interpreted
    )


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def _contents(result: Any) -> Iterator[object]:
    """A result's tensors, arrays and pictures, as tensors on the host, and its plain values."""
    if isinstance(result, Tensor):
        yield result.detach().to("cpu", copy=True).contiguous()
    elif hasattr(result, "__array_interface__") and hasattr(result, "tobytes"):
        yield result.__array_interface__["shape"], result.__array_interface__["typestr"]
        yield torch.frombuffer(bytearray(b"\0" + result.tobytes()), dtype=torch.uint8)
    elif isinstance(result, (Mapping, list, tuple)):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _contents(item)
    elif dataclasses.is_dataclass(result):  # A modular pipeline's state is one.
        yield from _contents(vars(result))
    elif isinstance(result, (bool, int, float, str)):
        yield repr(result)


@contextlib.contextmanager
def _same_randomness(generators: list[torch.Generator]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        stack.callback(random.setstate, random.getstate())
        owners: list[Any] = [*generators, sys.modules.get("numpy.random")]
        for owner in filter(None, owners):
            stack.callback(owner.set_state, owner.get_state())
        yield


@contextlib.contextmanager
def _same_attributes(target: Any) -> Iterator[None]:
    """A call leaves its timesteps in the scheduler, and its options in the pipeline."""
    parts = [target, *target.components.values()] if hasattr(target, "components") else []
    owners = [p for p in parts if p is target or "Scheduler" in type(p).__name__]
    kept = [
        {name: copy.copy(own) if type(own) is list else own for name, own in vars(owner).items()}
        for owner in owners
    ]
    try:
        yield
    finally:
        for owner, attributes in zip(owners, kept):
            if "_all_hooks" in attributes:  # Offloading makes its hooks anew after each call.
                attributes["_all_hooks"] = owner._all_hooks
            vars(owner).clear()
            vars(owner).update(attributes)


def _holds_compiled_code(target: Any) -> bool:
    modules = [module for part in search.parts_of(target).values() for module in part.modules()]
    calls = (vars(own).get(name) for own in modules for name in ("forward", "_compiled_call_impl"))
    return any(hasattr(call, "_torchdynamo_orig_callable") for call in (target, *calls))


def _holders(target: Any, compiled: bool) -> list[Any]:
    """All that may have a mark. A compiled target needs no known model, and is not patched."""
    with contextlib.suppress(*[TypeError] * compiled):
        found = search.search(target)
        modules = (module for model in found.models for module in model.modules())
        holders = [*dict.fromkeys(modules), *found.processors.values()]
        return holders if not compiled or any(MARK in vars(own) for own in holders) else []
    return []


@contextlib.contextmanager
def _as_stock(holders: list[Any]) -> Iterator[None]:
    """A module without its mark runs stock's code."""
    marks = [(own, vars(own).pop(MARK)) for own in holders if MARK in vars(own)]
    try:
        yield
    finally:
        for holder, state in marks:
            vars(holder)[MARK] = state


@contextlib.contextmanager
def _as_patched(target: Any, holders: list[Any]) -> Iterator[bool]:
    """Patched, with counts and graphs that start anew. It gives whether there are graphs."""
    states = {vars(own)[MARK] for own in holders if MARK in vars(own)}
    with_graphs = [own for own in holders if GRAPHS in vars(own)]
    with contextlib.ExitStack() as stack:
        if holders and not states:
            stack.callback(unpatch, patch(target))
        for state in states:
            stack.callback(setattr, state, "tally", state.tally)
            state.tally = Tally()
        for model in with_graphs:
            stack.callback(vars(model).__setitem__, GRAPHS, vars(model)[GRAPHS])
            vars(model)[GRAPHS] = Graphs()
        yield bool(with_graphs)
