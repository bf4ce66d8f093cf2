"""Steps in which nothing can be fused, where a patched model must not be slower than stock."""

import copy
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchmarks.support import timing
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.samples.denoisers import SAMPLES, Sample


@dataclass
class IdleCase:
    name: str
    sample: Sample
    device: str
    training: bool
    rounds: int

    def _step(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        with torch.set_grad_enabled(self.training):
            output = model(**inputs)[0]
            if self.training:
                output.float().square().mean().backward()

    def run(self) -> dict[str, Any]:
        dtype = torch.bfloat16 if self.device == "cuda" else torch.float32
        stock = self.sample.model(dtype, self.device)
        inputs = self.sample.inputs(stock, dtype, self.device)
        if self.training:
            from peft import LoraConfig

            stock.add_adapter(
                LoraConfig(r=32, target_modules=r".*blocks.*\.(to_q|to_k|to_v|to_qkv_mlp_proj)")
            )
            stock.train().enable_gradient_checkpointing()
        ours = patch(copy.deepcopy(stock, {id(p): p for p in stock.parameters()}))
        models = {"stock": stock, "ditfuse": ours}
        steps = {
            name: functools.partial(self._step, model, inputs) for name, model in models.items()
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ditfuse fused nothing")
            for step in steps.values():
                step()
            times = {name: own.ms for name, own in timing.in_turns(steps, self.rounds).items()}
        return {"kind": "idle", "fused": report(ours).fused, "step_ms": times}


KLEIN = SAMPLES["flux2"]
CASES = [
    IdleCase("klein 4B, 1024², LoRA training with checkpointing", KLEIN, "cuda", True, 7),
    IdleCase(
        "klein at width 256, 5 + 5 blocks, 20 tokens, on a CPU",
        KLEIN.small().shallow(5),
        "cpu",
        False,
        101,
    ),
]
