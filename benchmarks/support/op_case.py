"""One op at one shape, beside a plain copy, eager PyTorch, `torch.compile` and the peers."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.support import timing
from ditfuse.ops.head import call as head
from ditfuse.ops.row import call as row
from ditfuse.runtime import selfcheck
from ditfuse.runtime.operator import Operator
from ditfuse.runtime.step import counting


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


@dataclass
class Peer:
    """Another library's function, and how the inputs become its arguments (which is not timed)."""

    function: str
    arguments: Callable[..., Sequence[object]] = lambda *inputs: inputs
    result: Callable[[Any], object] = lambda result: result


def sglang(name: str, *rest: Callable[..., Any]) -> dict[str, Peer]:
    return {"SGLang": Peer(f"sglang.kernels.ops.diffusion:{name}", *rest)}


@dataclass
class OpCase:
    name: str
    inputs: Callable[[], Sequence[Tensor]]
    ours: Callable[..., object]
    eager: Callable[..., object]
    peers: dict[str, Peer] = field(default_factory=dict)
    keywords: Callable[..., dict[str, Any]] | None = None
    """Our op's arguments, made from the inputs outside the timing, as the peers' are."""
    share_read: float = 1.0  # Of the inputs' bytes; the rest is discarded unread.
    kind: str = "op"  # It decides the table.

    def bytes_moved(self, inputs: Sequence[Tensor]) -> int:
        written = sum(tensor.nbytes for tensor in tree_leaves(self.eager(*inputs)))
        return int(sum(tensor.nbytes for tensor in inputs) * self.share_read) + written

    def bind(self, *inputs: Tensor) -> timing.Thunk:
        if self.keywords is None:
            return functools.partial(self.ours, *inputs)
        return functools.partial(self.ours, **self.keywords(*inputs))

    def contenders(self) -> dict[str, Callable[..., timing.Thunk]]:
        """For each, a function from inputs to the call that is timed."""
        compiled = torch.compile(self.eager, dynamic=False)
        found: dict[str, Callable[..., timing.Thunk]] = {"ditfuse": self.bind}
        for name, function in (("eager", self.eager), ("compile", compiled)):
            found[name] = functools.partial(functools.partial, function)
        return found | {name: functools.partial(_bind, peer) for name, peer in self.peers.items()}

    def first_calls(self, names: list[str]) -> dict[str, float]:
        """Times nothing, but fills the compilers' caches on disk for `run`."""
        torch.compiler.reset()
        inputs = self.inputs()
        for bind in self.contenders().values():
            with contextlib.suppress(Exception):  # `run` reports it.
                bind(*inputs)()
        return {}

    def rotating_inputs(self) -> list[Sequence[Tensor]]:
        first = self.inputs()
        more = timing.rotations(self.bytes_moved(first)) - 1
        return [first, *(self.inputs() for _ in range(more))]

    def run(self) -> dict[str, Any]:
        torch.compiler.reset()
        sets = self.rotating_inputs()
        moved = self.bytes_moved(sets[0])
        expected = tree_leaves(self.eager(*sets[0]))
        record: dict[str, Any] = {
            "kind": self.kind,
            "megabytes": moved / 1e6,
            "copy_us": timing.copy_time(moved),
            "extra_bytes": _extra_memory(self.bind(*sets[0])),
            "contenders": {},
            "absent": {},
        }
        timed = {"add": functools.partial(torch.add, *noise(2, 8))}
        for name, bind in self.contenders().items():
            try:
                thunks = [bind(*inputs) for inputs in sets]
                results = tree_leaves(thunks[0]())
                record["contenders"][name] = {
                    "same_bits": all(_equal(a, b) for a, b in zip(results, expected)),
                    "device_us": timing.device_time(thunks),
                }
                timed[name] = thunks[0]
            except Exception as error:
                if name not in self.peers:
                    raise
                record["absent"][name] = f"{type(error).__name__}: {str(error)[:80]}"
        host = timing.host_times(timed)
        for name, contender in record["contenders"].items():
            contender["host_us"] = host[name]
        record["add_host_us"] = host["add"]
        with _pytorch_doing_the_norms(), counting() as tally:
            timed["ditfuse"]()
            if tally.reasons:
                pair = {name: timed[name] for name in ("ditfuse", "eager")}
                record["host_us_with_pytorchs_norm"] = timing.host_times(pair)
        return record


@contextlib.contextmanager
def _pytorch_doing_the_norms() -> Iterator[None]:
    """As where the self-check finds an order that it does not know."""
    with contextlib.ExitStack() as stack:
        for module in (row, head):
            for operator in vars(module).values():
                if isinstance(operator, Operator):
                    stack.enter_context(mock.patch.object(operator, "routes", {}))
        stack.enter_context(
            mock.patch.object(
                selfcheck, "first_doubt", lambda doubts, _: doubts and "another order"
            )
        )
        yield


def _bind(peer: Peer, *inputs: Tensor) -> timing.Thunk:
    function, arguments = pkgutil.resolve_name(peer.function), peer.arguments(*inputs)
    return lambda: peer.result(function(*arguments))


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (a, b)))


def _extra_memory(thunk: timing.Thunk) -> int:
    """Peak bytes of a warm call beyond what it returns."""
    thunk()
    torch.cuda.reset_peak_memory_stats()
    result = thunk()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra
