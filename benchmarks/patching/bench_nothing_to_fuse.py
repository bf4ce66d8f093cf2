"""Steps in which nothing can be fused, where a patched model must not be slower than stock."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.support import timing
from benchmarks.support.part_case import sharing_weights
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES, Sample


@dataclass
class IdleCase:
    name: str
    sample: Sample
    rounds: int

    def run(self) -> dict[str, Any]:
        stock = self.sample.model(torch.float32, "cpu")
        inputs = self.sample.inputs(stock, torch.float32, "cpu")
        models = {"stock": stock, "ditfuse": patch(sharing_weights(stock))}
        steps = {name: functools.partial(model, **inputs) for name, model in models.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ditfuse fused nothing")
            for step in steps.values():
                step()
            times = {name: own.ms for name, own in timing.in_turns(steps, self.rounds).items()}
        return {"kind": "idle", "fused": report(models["ditfuse"]).fused, "step_ms": times}


_SMALL = SAMPLES["flux2"].small().shallow(5)
CASES = [IdleCase("klein at width 256, 5 + 5 blocks, 20 tokens, on a CPU", _SMALL, 101)]
