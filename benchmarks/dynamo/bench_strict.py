"""Inductor's `numerics="strict"`, which comes nearer to eager's bits, from PyTorch 2.15."""

from typing import Any

import torch
from torch._inductor import list_options

from benchmarks.support import timing
from benchmarks.support.part_case import PartCase, comparable, sharing_weights, stepping
from benchmarks.support.step_case import compile_blocks
from ditfuse.runtime.evidence import bits
from ditfuse.samples.denoisers import SAMPLES


class StrictCase(PartCase):
    is_possible = "numerics" in list_options()

    def contenders(self, compiled: bool) -> dict[str, Any]:
        models = super().contenders(compiled)
        if compiled:
            models["strict"] = sharing_weights(models["stock"])
            compile_blocks(models["strict"], options={"numerics": "strict"})
        return models

    def measure(self, models: dict[str, Any]) -> dict[str, Any]:
        calls = self.calls(models)
        for call in calls.values():
            call()
        results = {name: bits(comparable(call())[0]) for name, call in calls.items()}
        contenders = {
            name: {
                "ms": turns.ms,
                "equal": torch.eq(results[name], results["stock"]).double().mean().item(),
            }
            for name, turns in timing.in_turns(calls, self.rounds).items()
        }
        return {"kind": "strict", "contenders": contenders}

    def profiles(self) -> dict[str, dict[str, float]]:
        return {}


_MODELS = {"FLUX.2 klein 4B, 1024²": "flux2", "FLUX.1, 1024²": "flux"}
CASES = [
    StrictCase(f"{name}, beside strict numerics", *stepping(SAMPLES[key]), compile_blocks)
    for name, key in _MODELS.items()
]
