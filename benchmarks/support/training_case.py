"""A training step without its optimiser, and the backward pass of one op."""

import contextlib
import functools
import multiprocessing
import pkgutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.support import timing
from benchmarks.support.part_case import sharing_weights
from benchmarks.support.step_case import compile_blocks, profile
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.evidence import same_bits
from ditfuse.samples.calls import Grid
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.training import deterministic, gradients, trained, with_trainable_lora


@dataclass
class TrainingCase:
    """A rank-16 fp32 LoRA on each linear of the blocks, under autocast."""

    name: str
    family: str
    grid: Grid | None = None
    checkpointed: bool = True
    beside_compile: bool = True
    rounds: int = 5

    def _stock(self) -> tuple[Any, dict[str, Any]]:
        sample = SAMPLES[self.family]
        sample = replace(sample, grid=self.grid or sample.grid)
        model = sample.model(torch.bfloat16, "cuda")
        torch.manual_seed(0)
        with_trainable_lora(model)
        if self.checkpointed:
            model.enable_gradient_checkpointing()
        return model, sample.inputs(model, torch.bfloat16, "cuda")

    def _steps(self) -> tuple[Any, dict[str, timing.Thunk]]:
        stock, inputs = self._stock()
        models = {"stock": stock, "ditfuse": patch(sharing_weights(stock))}
        steps = {
            name: functools.partial(gradients, own, inputs, trained(own))
            for name, own in models.items()
        }
        return models["ditfuse"], steps

    def _timed(self, steps: dict[str, timing.Thunk]) -> dict[str, dict[str, Any]]:
        for step in (*steps.values(), *steps.values()):
            step()
        return {name: own._asdict() for name, own in timing.in_turns(steps, self.rounds).items()}

    def compiled_alone(self) -> dict[str, Any]:
        model, inputs = self._stock()
        compile_blocks(model)
        return self._timed({"compile": functools.partial(gradients, model, inputs, trained(model))})

    def run(self) -> dict[str, Any]:
        contenders = {}
        if self.beside_compile:  # PyTorch 2.11 crashes if it compiles after an eager training step.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                contenders = pool.submit(self.compiled_alone).result()
        ours, steps = self._steps()
        contenders |= self._timed(steps)
        with deterministic():
            same = all(map(same_bits, steps["ditfuse"](), steps["stock"]()))
        contenders["ditfuse"]["same_bits"] = same
        return {"kind": "training", "fallbacks": report(ours).reasons, "contenders": contenders}

    def profiles(self) -> dict[str, dict[str, float]]:
        steps = self._steps()[1]
        for step in steps.values():
            timing.wall_time(step)
        return {name: profile(step) for name, step in steps.items()}


@dataclass
class BackwardCase:
    """Its time is that of both passes less that of the forward one, each in a CUDA graph."""

    name: str
    inputs: Callable[[], Sequence[Tensor]]
    """The first `streams` of them need gradients."""
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    passes: float
    """The least that the backward pass reads and writes, in sizes of the first input."""
    streams: int = 1
    liger: tuple[str, Callable[..., Sequence[object]]] | None = field(default=None, repr=False)
    """Its autograd function, and how the inputs become that one's arguments."""

    def _contenders(self) -> dict[str, Callable[..., Any]]:
        found = {"ditfuse": self.ours, "eager": self.eager}
        if self.liger:
            with contextlib.suppress(ImportError):
                function, arguments = pkgutil.resolve_name(self.liger[0]), self.liger[1]
                found["Liger"] = lambda *inputs: function.apply(*arguments(*inputs))
        return found

    def _both(self, function: Any, inputs: Sequence[Tensor], seeds: list[Tensor] | None) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs[: self.streams]]
        with torch.enable_grad():
            results = tree_leaves(function(*leaves, *inputs[self.streams :]))
            return torch.autograd.grad(results, leaves, seeds) if seeds else results[0].detach()

    def run(self) -> dict[str, Any]:
        moved = int(self.passes * self.inputs()[0].nbytes)
        sets = [self.inputs() for _ in range(timing.rotations(moved))]
        seeds = [[*map(torch.randn_like, tree_leaves(self.eager(*inputs)))] for inputs in sets]
        due, contenders = self._both(self.eager, sets[0], seeds[0]), {}
        for (
            name,
            function,
        ) in self._contenders().items():  # Liger overwrites its inputs: it is last.
            same = all(map(same_bits, self._both(function, sets[0], seeds[0]), due))
            both, forward = (
                timing.device_time(
                    [functools.partial(self._both, function, *own) for own in zip(sets, given)]
                )
                for given in (seeds, [None] * len(sets))
            )
            contenders[name] = {"device_us": both - forward, "same_bits": same}
        return {"kind": "backward", "copy_us": timing.copy_time(moved), "contenders": contenders}
