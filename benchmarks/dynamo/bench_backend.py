"""A step of models without recipes: stock, and with their blocks compiled by each backend."""

import dataclasses
import functools
from typing import Any

import torch

from benchmarks.support import timing
from benchmarks.support.crew import alone
from benchmarks.support.part_case import PartCase, sharing_weights, stepping
from benchmarks.support.step_case import HOST_BOUND_ROUNDS, compile_blocks, profile
from ditfuse.dynamo.backend import compile_graph
from ditfuse.runtime.step import counting
from ditfuse.samples.others import OTHERS, Block


class BackendCase(PartCase):
    compiled = False  # Its first steps are timed, so nothing may fill the caches before.

    def contenders(self, compiled: bool) -> dict[str, Any]:
        assert self.compile is not None
        models = {"stock": self.build()}
        for name, backend in (("compile", "inductor"), ("ditfuse", compile_graph)):
            models[name] = sharing_weights(models["stock"])
            self.compile(models[name], backend=backend)
        return models

    def fallbacks(self, models: dict[str, Any]) -> dict[str, int]:
        with counting() as counts:
            self.call(models["ditfuse"])
        return dict(counts.reasons)

    def measure(self, models: dict[str, Any]) -> dict[str, Any]:
        with alone():
            firsts = {name: timing.wall_time(call) for name, call in self.calls(models).items()}
        return super().measure(models) | {"kind": "backend", "first_s": firsts}

    def profiles(self) -> dict[str, dict[str, float]]:
        calls = self.calls(self.contenders(compiled=True))
        for call in calls.values():
            call()
        return {name: profile(call) for name, call in calls.items()}


@functools.cache
def _block_inputs() -> list[torch.Tensor]:
    shapes = (1, 4096, 3072), (1, 3072)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


# Sana's step is all the host's time, whose speed changes from one step to the next.
_ROUNDS = {"sana": 4 * HOST_BOUND_ROUNDS, "cogvideox": 3}
_SANA_2K = dataclasses.replace(OTHERS["sana"], grid=(1, 64, 64))
CASES = [
    *(
        BackendCase(sample.title, *stepping(sample), compile_blocks, _ROUNDS.get(name, 7))
        for name, sample in OTHERS.items()
    ),
    BackendCase(f"{_SANA_2K.title}, 2048²", *stepping(_SANA_2K), compile_blocks, HOST_BOUND_ROUNDS),
    BackendCase(
        "A block of one's own, 4096 × 3072",
        lambda: Block(3072, 24).to("cuda", torch.bfloat16),
        lambda block: block(*_block_inputs()),
        functools.partial(Block.compile, dynamic=False),
        rounds=HOST_BOUND_ROUNDS,
    ),
]
