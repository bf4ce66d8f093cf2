"""Inductor's part: its options, and which pointwise operations it computes as eager does.

That depends on the release, the dtypes and even a constant operand. So each kind of call is
compiled and compared with eager's result on this device, on every 16-bit value.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor.exc import InductorError
from torch.utils._python_dispatch import _disable_current_modes

from ditfuse.dynamo import nodes
from ditfuse.dynamo.nodes import aten, value
from ditfuse.runtime import settings
from ditfuse.runtime.evidence import Noise, same_bits
from ditfuse.runtime.experiment import Postponed, experiment

OPTIONS = {
    # Round where eager code rounds, and merge no product into a sum.
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    # These replace operations by others, or compute constants in double precision.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    # These change layouts, by which PyTorch picks its kernels.
    "shape_padding": False,
    "layout_optimization": False,
    "comprehensive_padding": False,
    "fallback_random": True,
    # Hidden calls give new tensors, which are always aligned.
    "alignment_asserts": False,
}
_PATTERNS = 2**16
_HALVES = (torch.bfloat16, torch.float16)


def has_inductor(device: torch.device) -> bool:
    """On a CPU, graphs are only rewritten to test that, which needs no C++ compiler."""
    return device.type == "cuda"


def by_inductor(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A context of its own keeps it from the records of the tracer that has called us."""
    fake_mode = detect_fake_mode(inputs)

    def compiled(options: dict[str, bool]) -> Any:
        with tracing(TracingContext(fake_mode) if fake_mode else None):
            return torch._inductor.compile(graph, list(inputs), options)

    try:
        return compiled(OPTIONS)
    except InductorError as error:
        if not isinstance(error.inner_exception, AssertionError):
            raise
        # In torch 2.11, the search for the best tiling fails on some `cat`s.
        return compiled(OPTIONS | {"triton.coalesce_tiling_analysis": False})


def drop_divisions_by_one(graph: fx.Graph) -> None:
    """Most attention layers of diffusers end in one. Inductor drops a copy, but not a division."""
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if node.args[1] == 1 and value(node).is_floating_point():
            nodes.substitute(node, nodes.call_before(node, aten.clone.default, node.args[0]))


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Lets a trial compute with real tensors while a graph is compiled."""
    with _disable_current_modes(), tracing(None), torch.no_grad():
        yield


@dataclass(frozen=True)
class Operand:
    place: int
    dtype: torch.dtype
    device: torch.device
    has_axes: bool


@dataclass(frozen=True)
class Kind:
    """A pointwise call without its shapes."""

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    spelling: str
    """Tells constants apart that Python takes as equal, such as 0, 0.0 and -0.0."""

    @classmethod
    def of(cls, node: fx.Node) -> "Kind":
        def general(place: int, item: Any) -> Any:
            x = value(item)
            return Operand(place, x.dtype, x.device, x.dim() > 0) if isinstance(x, Tensor) else x

        args = tuple(general(*pair) for pair in enumerate(node.args))
        kwargs = tuple((k, general(len(args), item)) for k, item in node.kwargs.items())
        return cls(node.target, args, kwargs, repr((args, kwargs)))

    def with_its_fp32_form(self) -> list["Kind"]:
        """Several operands cannot take every value, and 16 bits would hide a contraction."""
        if sum(isinstance(x, Operand) and x.dtype.is_floating_point for x in self.args) < 2:
            return [self]
        wide = tuple(
            replace(x, dtype=torch.float32) if isinstance(x, Operand) and x.dtype in _HALVES else x
            for x in self.args
        )
        return [self, replace(self, args=wide, spelling=repr((wide, self.kwargs)))]


def values_for(operand: Operand) -> Tensor:
    """Every 16-bit value, in an order of its own for each place, then ordinary numbers and ties."""
    generator = torch.Generator().manual_seed(operand.place)
    noise = 3 * torch.randn(2 * _PATTERNS, generator=generator, device="cpu", dtype=torch.float64)
    if not operand.has_axes:
        x = noise[0].abs() + 1
    elif operand.dtype.is_floating_point:
        patterns = torch.randperm(_PATTERNS, generator=generator, device="cpu").to(torch.int16)
        ties = Noise(noise.device, operand.place).on_ties(noise[:_PATTERNS].float())
        x = torch.cat([*map(patterns.view, _HALVES), noise[_PATTERNS:], ties])
    else:
        x = torch.cat([noise, noise**7]) * (noise.repeat(2) > -1)
    return x.to(operand.dtype).to(operand.device)


def _try(kinds: Sequence[Kind]) -> dict[Kind, bool]:
    """All in one graph, since a compilation takes seconds."""
    graph, operands = fx.Graph(), list[Operand]()

    @functools.cache
    def placeholder(operand: Operand) -> fx.Node:
        operands.append(operand)
        return graph.placeholder(f"operand_{len(operands)}")

    def argument(item: Any) -> Any:
        return placeholder(item) if isinstance(item, Operand) else item

    calls = [
        (kind.target, tuple(map(argument, kind.args)), {k: argument(v) for k, v in kind.kwargs})
        for kind in kinds
    ]
    graph.output(tuple(graph.call_function(*call) for call in calls))
    module = fx.GraphModule(torch.nn.Module(), graph)
    with outside_the_trace():
        inputs = [values_for(operand) for operand in operands]
        expected = module(*inputs)
        return dict(zip(kinds, map(same_bits, by_inductor(module, inputs)(*inputs), expected)))


@experiment(settings.operators)
def is_exact(device: torch.device, kind: Kind, *, batch: Callable[[], dict[Kind, bool]]) -> bool:
    return (batch() if kind in batch() else _try([kind]))[kind]


def inexact(calls: Sequence[fx.Node]) -> set[fx.Node]:
    """Those of the pointwise calls for which Inductor is not known to give eager's bits."""
    questions = {
        node: [(value(node).device, kind) for kind in Kind.of(node).with_its_fp32_form()]
        for node in calls
        if has_inductor(value(node).device)
    }
    asked = dict.fromkeys(question for own in questions.values() for question in own)
    untried = [kind for device, kind in asked if is_exact.known(device, kind) is None]
    batch = functools.cache(lambda: _try(untried))
    with contextlib.suppress(Postponed):
        for question in asked:
            is_exact(*question, batch=batch)
    exact = {node for node, own in questions.items() if all(is_exact.known(*q) for q in own)}
    return set(calls) - exact
