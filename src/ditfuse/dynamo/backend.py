"""The backend: it decides whether a graph is compiled, and whether the compiled one may run."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import RestartAnalysis
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo import check, rewrites
from ditfuse.dynamo.lowering import lowered
from ditfuse.dynamo.nodes import copied, value
from ditfuse.dynamo.proof import ELSEWHERE, Proof
from ditfuse.patching.steps import DISABLED, device_obstacle
from ditfuse.runtime.choice import is_disabled
from ditfuse.runtime.experiment import CAPTURING, NO_MEMORY, Postponed, is_capturing
from ditfuse.runtime.step import counting_apart, current_step, note_all, note_fallback
from ditfuse.runtime.tally import summary


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> "Graph":
    """Dynamo calls this for each graph that it has traced."""
    rewrites.trace_again_if_rewritten(graph.graph)
    tensors = [t for t in tree_leaves([*map(value, graph.graph.nodes)]) if isinstance(t, Tensor)]
    result = Graph(copied(graph))
    result.reason = DISABLED if is_disabled() else device_obstacle(*(x.device for x in tensors))
    if not result.reason and any(x.requires_grad and _is_computed(x) for x in tensors):
        result.reason = "gradients are needed"
        _warn_of_gradients()
    if result.reason is None:
        try:
            result.proof = Proof(result.eager, lowered(graph, inputs))
        except RestartAnalysis:  # This is how Dynamo is asked to trace again.
            raise
        except Exception as error:  # Whatever eager PyTorch can run must run.
            if current_step().backend != "auto":
                raise
            result.give_up(f"it cannot be compiled ({summary(error)})")
    return result


@functools.cache
def _warn_of_gradients() -> None:
    message = "ditfuse runs a graph eagerly because gradients are enabled; use torch.no_grad()"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_computed(tensor: Tensor) -> bool:
    """A view of a weight requires gradients even where they are disabled."""
    return (tensor._base if tensor._base is not None else tensor).grad_fn is not None or (
        tensor._base is not None and torch.is_grad_enabled()
    )


class Graph:
    """Runs one graph: compiled once that has given eager's bits, and otherwise eagerly."""

    def __init__(self, eager: fx.GraphModule) -> None:
        self.eager = eager
        self.proof: Proof | None = None
        self.reason: str | None = None
        """Why it runs eagerly."""

    def give_up(self, reason: str) -> None:
        self.proof, self.reason = None, reason
        warnings.warn(f"ditfuse runs a graph eagerly: {reason}", RuntimeWarning, stacklevel=2)

    def __call__(self, *inputs: Any) -> Any:
        proof, step = self.proof, current_step()
        if step.tally is not None:
            step.tally.graphs += 1
        if proof is None:
            return self._eagerly(inputs, self.reason)
        fault = "" if step.backend == "triton" else proof.known(inputs)
        if fault is None:
            return self._checking(proof, inputs)
        if fault:
            return self._eagerly(inputs, fault)
        try:
            return proof.compiled.run(*inputs)
        except AssertionError as error:  # At a new size, PyTorch may pick another layout.
            results = self._eagerly(inputs, "its compiled form fails")  # Bad input raises here.
            self.give_up(f"its compiled form fails ({summary(error)})")
            return results

    def _eagerly(self, inputs: Sequence[Any], reason: str | None) -> Any:
        note_fallback(f"A graph runs eagerly: {reason}")
        return self.eager.forward(*inputs)

    def _checking(self, proof: Proof, inputs: Sequence[Any]) -> Any:
        """The caller gets the eager graph's results. Then the compiled one runs on the side."""
        if is_capturing(proof.device):
            return self._eagerly(inputs, CAPTURING)
        try:
            before = check.copies(inputs, proof.compiled.written)
        except torch.OutOfMemoryError:
            return self._eagerly(inputs, NO_MEMORY)
        with counting_apart() as eager_counts:
            results = self.eager.forward(*inputs)
        try:
            with counting_apart():
                fault = proof.verdict(
                    before, check.outcome(results, inputs, proof.compiled.written)
                )
            if fault and fault != ELSEWHERE:
                self.give_up(fault)
        except Postponed as cause:
            fault = str(cause)
        note_all(eager_counts if fault else proof.counts)
        if fault:
            note_fallback(f"A graph runs eagerly: {fault}")
        return results
