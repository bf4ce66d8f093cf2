"""A step with LoRAs or quantised weights, which also stands beside the patched plain step."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.support.part_case import PartCase, sharing_weights, stepping
from benchmarks.support.step_case import compile_blocks
from ditfuse.patching.patcher import patch
from ditfuse.samples.denoisers import SAMPLES, Sample
from ditfuse.samples.linears import block_linears

Convert = Callable[[Any, list[str]], None]

_MODELS = {
    "klein 4B, 1024²": SAMPLES["flux2"],
    "Wan 1.3B, 4 blocks, 480p": SAMPLES["wan"].shallow(4),
    "Qwen-Image, 6 blocks, 1024²": SAMPLES["qwen-image"].shallow(6),
}


class WeightsCase(PartCase):
    def __init__(self, name: str, sample: Sample, convert: Convert, compiled: bool) -> None:
        super().__init__(name, *stepping(sample), compile_blocks if compiled else None)
        self._convert = convert

    def contenders(self, compiled: bool) -> dict[str, Any]:
        models = {"stock": self._converted()}
        hooked = any("_diffusers_hook" in vars(module) for module in models["stock"].modules())
        for name in (*["compile"] * (compiled and self.compiled), "ditfuse"):
            # A copy of a hooked model would run the original's layers.
            models[name] = self._converted() if hooked else sharing_weights(models["stock"])
        if self.compile and compiled:
            self.compile(models["compile"])
        patch(models["ditfuse"])
        return models

    def _converted(self) -> Any:
        model = self.build()
        torch.manual_seed(0)
        self._convert(model, block_linears(model))
        return model

    def measure(self, models: dict[str, Any]) -> dict[str, Any]:
        return super().measure(models | {"plain": patch(self.build())}) | {"kind": "weights"}

    def profiles(self) -> dict[str, dict[str, float]]:
        return {}


def on_each_model(weights: str, convert: Convert) -> list[WeightsCase]:
    return [
        WeightsCase(f"{weights}: {title}", sample, convert, compiled=title.startswith("klein"))
        for title, sample in _MODELS.items()
    ]
