"""One op at one shape, beside a plain copy, eager PyTorch, `torch.compile` and the peers."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.support import timing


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
    share_read: float = 1.0  # Of the inputs' bytes; the rest is discarded unread.

    def bytes_moved(self, inputs: Sequence[Tensor]) -> int:
        written = sum(tensor.nbytes for tensor in tree_leaves(self.eager(*inputs)))
        return int(sum(tensor.nbytes for tensor in inputs) * self.share_read) + written

    def contenders(self) -> dict[str, Callable[..., timing.Thunk]]:
        """For each, a function from inputs to the call that is timed."""
        compiled = torch.compile(self.eager, dynamic=False)
        found = {
            name: functools.partial(functools.partial, function)
            for name, function in (("ditfuse", self.ours), ("eager", self.eager), ("compile", compiled))
        }
        return found | {name: functools.partial(_bind, peer) for name, peer in self.peers.items()}

    def warm_up(self) -> None:
        """Fills the compilers' caches on disk."""
        inputs = self.inputs()
        self.ours(*inputs)
        torch.compile(self.eager, dynamic=False)(*inputs)

    def run(self) -> dict[str, Any]:
        torch.compiler.reset()
        sets = [self.inputs()]
        moved = self.bytes_moved(sets[0])
        sets += [self.inputs() for _ in range(timing.rotations(moved) - 1)]
        expected = tree_leaves(self.eager(*sets[0]))
        small = noise(8)
        record: dict[str, Any] = {
            "kind": "op",
            "megabytes": moved / 1e6,
            "copy_us": timing.copy_time(moved),
            "add_host_us": timing.host_time(functools.partial(torch.add, small, small)),
            "extra_bytes": _extra_memory(functools.partial(self.ours, *sets[0])),
            "contenders": {},
            "absent": {},
        }
        for name, bind in self.contenders().items():
            try:
                thunks = [bind(*inputs) for inputs in sets]
                results = tree_leaves(thunks[0]())
                record["contenders"][name] = {
                    "same_bits": all(_equal(a, b) for a, b in zip(results, expected)),
                    "device_us": timing.device_time(thunks),
                    "host_us": timing.host_time(thunks[0]),
                }
            except Exception as error:
                if name not in self.peers:
                    raise
                record["absent"][name] = f"{type(error).__name__}: {str(error)[:80]}"
        return record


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
