"""One denoising step: stock, with `compile_repeated_blocks`, and patched, interleaved."""

import copy
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.support import timing
from ditfuse.patching.family import Family
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.backlog import PATIENCE
from ditfuse.runtime.evidence import same_bits
from ditfuse.samples.denoisers import Sample

HOST_BOUND_ROUNDS = 25  # A host's speed varies far more than a GPU's.

_KINDS = {  # The first pattern that a kernel's name matches. All others are glue.
    "glue": re.compile(
        r"^triton_|^(row|head|activation|layout|channel|chains|coefficients)_kernel|nchw|nhwcTo|nhwcAdd"
    ),
    "attention": re.compile(r"flash|fmha|sdpa|attention", re.IGNORECASE),
    "matmul": re.compile(r"gemm|gemv|nvjet|cutlass|xmma|splitK|cublas|conv", re.IGNORECASE),
}


def compile_blocks(model: Any, **options: Any) -> None:
    """Some models list no repeated blocks. Theirs are the members of their lists of layers."""
    lists = (child for child in model.children() if isinstance(child, torch.nn.ModuleList))
    listed = {type(block).__name__ for blocks in lists for block in blocks}
    model._repeated_blocks = model._repeated_blocks or sorted(listed)
    model.compile_repeated_blocks(dynamic=False, **options)


@dataclass
class StepCase:
    name: str
    family: Family
    sample: Sample
    compiled: bool = True
    rounds: int = 7
    more_inputs: Callable[[], dict[str, Any]] = dict
    times_first_call: bool = False

    @property
    def class_name(self) -> str:
        return self.sample.class_name

    def _steps(self, sample: Sample) -> tuple[Any, dict[str, timing.Thunk]]:
        """The model to patch, and a step of each contender. They share their weights."""
        stock = sample.model(torch.bfloat16, "cuda")
        inputs = sample.inputs(stock, torch.bfloat16, "cuda") | self.more_inputs()
        models = {"stock": stock}
        for name in ["compile"] * self.compiled + ["ditfuse"]:
            models[name] = copy.deepcopy(stock, {id(p): p for p in stock.parameters()})
        if self.compiled:
            compile_blocks(models["compile"])
        return models["ditfuse"], {
            name: functools.partial(m, **inputs) for name, m in models.items()
        }

    def first_calls(self, names: list[str]) -> dict[str, float]:
        """The first few blocks of each kind compile and wait as all of them would."""
        shallow, config = self.sample.shallow(PATIENCE + 1), self.sample.config
        fewer = {key: n for key, n in config.items() if type(n) is int and n < shallow.config[key]}
        ours, steps = self._steps(shallow.with_config(**fewer))
        return {"patch": timing.wall_time(lambda: patch(ours))} | timing.first_extras(steps, names)

    def run(self) -> dict[str, Any]:
        ours, steps = self._steps(self.sample)
        patch(ours)
        outputs = {name: tree_leaves(step()) for name, step in steps.items()}
        outputs["ditfuse"] += tree_leaves(steps["ditfuse"]())  # The first was partly PyTorch's.
        contenders = {
            name: {
                "step_ms": turns.ms,
                "same_bits": all(map(same_bits, outputs[name], outputs["stock"] * 2)),
            }
            for name, turns in timing.in_turns(steps, self.rounds).items()
        }
        return {
            "kind": "step",
            "weight_bytes": sum(parameter.nbytes for parameter in ours.parameters()),
            "finite": all(bool(output.isfinite().all()) for output in outputs["stock"]),
            "fallbacks": report(ours).reasons,
            "contenders": contenders,
        }

    def profiles(self) -> dict[str, dict[str, float]]:
        ours, steps = self._steps(self.sample)
        patch(ours)
        for step in steps.values():
            timing.wall_time(step)
        return {name: profile(step) for name, step in steps.items()}


def profile(step: timing.Thunk) -> dict[str, float]:
    """Device time by kind, launches, and the peak of memory beyond weights and inputs."""
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    launches = timing.launches(step)
    found = {f"{kind}_ms": 0.0 for kind in _KINDS} | {"launches": len(launches)}
    for name, us in launches:
        kind = next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), "glue")
        found[f"{kind}_ms"] += us / 1e3
    return found | {"peak_bytes": torch.cuda.max_memory_allocated() - resting}
