"""Compiles a function with the backend, and shows what became of its graphs."""

import contextlib
from collections import Counter

import torch

from ditfuse.dynamo import lowering
from ditfuse.dynamo.backend import compile_graph
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_same_bits

HAS_GPU = torch.cuda.is_available()


@contextlib.contextmanager
def checked():
    """As a user runs it. A CPU has no kernels, so there the ops run their references."""
    with torch.no_grad(), backend("auto" if HAS_GPU else "torch"), counting() as counts:
        yield counts


def ops_run(counts):
    return counts.fused if HAS_GPU else sum(n for r, n in counts.reasons.items() if "'torch'" in r)


def eager_graphs(counts):
    return [reason for reason in counts.reasons if reason.startswith("A graph runs eagerly")]


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, **options)


def assert_compiled_alike(run, eager, *args, **kwargs):
    """The second call is the first to return the compiled graph's own results."""
    with checked():
        expected = eager(*args, **kwargs)
    for _ in range(2):
        with checked() as counts:
            assert_same_bits(run(*args, **kwargs), expected)
        assert eager_graphs(counts) == []
    return counts


def assert_one_kernel_alike(function, *inputs):
    """Our kernel runs, on a CPU too, and no first call hides its results."""
    with torch.no_grad():
        with as_on_gpu():
            expected = function(*inputs)
        with backend("triton"), counting() as counts:
            assert_same_bits(compiled(function)(*inputs), expected)
    assert (counts.fused, counts.fallback) == (1, 0)


def spy_on_graphs(monkeypatch):
    """Counts the calls in each rewritten graph: our ops by name, and hidden ones as `eager`."""
    found, rewrite = Counter(), lowering.rewrite

    def spy(graph, device):
        rewrite(graph, device)
        for node in graph.nodes:
            space, _, name = getattr(node.target, "_name", "").partition("::")
            if space == "ditfuse_graph":
                found[f"eager {node.args[0].partition('(')[0].split('.')[-2]}"] += 1
            elif space:
                found[name if space == "ditfuse" else f"aten {name}"] += 1

    monkeypatch.setattr(lowering, "rewrite", spy)
    return found


def ours(found):
    return {name: count for name, count in found.items() if " " not in name}
