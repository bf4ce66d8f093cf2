"""The backend: it decides whether a graph is compiled, and whether the compiled one may run."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.exc import RestartAnalysis
from torch.utils._pytree import tree_leaves

from ditfuse.dynamo import check, diagnosis, settings
from ditfuse.dynamo.lowering import Lowered, lowered
from ditfuse.dynamo.nodes import copied, value
from ditfuse.patching.steps import device_obstacle
from ditfuse.runtime.choice import current_backend
from ditfuse.runtime.selfcheck import NO_MEMORY, is_capturing
from ditfuse.runtime.tally import counting_apart, note_all, note_fallback


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> "Graph":
    """Dynamo calls this for each graph that it has traced."""
    tensors = [t for t in tree_leaves([*map(value, graph.graph.nodes)]) if isinstance(t, Tensor)]
    devices = list(dict.fromkeys(tensor.device for tensor in tensors))
    result = Graph(copied(graph), devices)
    if any(tensor.requires_grad and _is_computed(tensor) for tensor in tensors):
        result.reason = "gradients are needed"
    else:
        result.reason = device_obstacle(*devices)
    if result.reason is None:
        try:
            result.lowered = lowered(graph, inputs)
        except RestartAnalysis:  # This is how Dynamo is asked to trace again.
            raise
        except Exception as error:  # Whatever eager PyTorch can run must run.
            if current_backend.get() != "auto":
                raise
            result.give_up(f"it cannot be compiled ({_summary(error)})")
    return result


def _is_computed(tensor: Tensor) -> bool:
    """A view of a weight requires gradients even where they are disabled."""
    return (tensor._base if tensor._base is not None else tensor).grad_fn is not None or (
        tensor._base is not None and torch.is_grad_enabled()
    )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class Graph:
    """Runs one graph: compiled once a call has given eager's bits, and otherwise eagerly."""

    def __init__(self, eager: fx.GraphModule, devices: list[torch.device]) -> None:
        self.eager, self.devices = eager, devices
        self.lowered: Lowered | None = None
        self.reason: str | None = None
        """Why it runs eagerly."""
        self._read_settings = settings.reader(eager.graph)
        self._proven_for: list[object] | None = None

    def give_up(self, reason: str) -> None:
        self.lowered, self.reason = None, reason
        warnings.warn(f"ditfuse runs a graph eagerly: {reason}", RuntimeWarning, stacklevel=2)

    def __call__(self, *inputs: Any) -> Any:
        compiled = self.lowered
        if compiled is None:
            return self._eagerly(inputs, self.reason)
        if current_backend.get() == "triton":
            return compiled.run(*inputs)
        if self._proven_for is not None:
            return self._later_call(compiled, inputs)
        if any(map(is_capturing, self.devices)):
            return self._eagerly(inputs, "it cannot be checked while a CUDA graph is captured")
        return self._first_call(compiled, inputs)

    def _eagerly(self, inputs: Sequence[Any], reason: str | None) -> Any:
        note_fallback(f"A graph runs eagerly: {reason}")
        return self.eager.forward(*inputs)

    def _after_failure(self, inputs: Sequence[Any], error: Exception) -> Any:
        results = self._eagerly(inputs, "its compiled form fails")  # Bad input raises here.
        self.give_up(f"its compiled form fails ({_summary(error)})")
        return results

    def _later_call(self, compiled: Lowered, inputs: Sequence[Any]) -> Any:
        if self._read_settings() != self._proven_for:
            return self._eagerly(inputs, "cuDNN or attention has other settings now")
        try:
            return compiled.run(*inputs)
        except AssertionError as error:  # At a new size, PyTorch may pick another layout.
            return self._after_failure(inputs, error)

    def _first_call(self, compiled: Lowered, inputs: Sequence[Any]) -> Any:
        """The compiled graph runs on the side. The caller gets the eager one's results."""
        try:
            with counting_apart() as counts:
                found = check.on_the_side(compiled.run, inputs, compiled.written, self.devices)
        except torch.OutOfMemoryError:
            return self._eagerly(inputs, NO_MEMORY)
        except Exception as error:
            return self._after_failure(inputs, error)
        before = check.copies(inputs, compiled.written)
        with counting_apart() as eager_counts:
            results = self.eager.forward(*inputs)
        if check.agree(found, check.outcome(results, inputs, compiled.written, self.devices)):
            self._proven_for = self._read_settings()
            note_all(counts)
            return results
        del found
        with counting_apart():
            place = diagnosis.first_difference(self.eager, before, self.devices)
        self.give_up(f"its compiled form differs from eager PyTorch, {place}")
        note_all(eager_counts)
        note_fallback(f"A graph runs eagerly: {self.reason}")
        return results
