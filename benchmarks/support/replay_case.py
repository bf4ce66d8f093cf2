"""Work with `graphs=True`, beside the same without, and beside PyTorch's own CUDA graphs."""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.support import timing
from benchmarks.support.part_case import PartCase, sharing_weights
from benchmarks.support.step_case import profile
from ditfuse.offloading.plan import MEASUREMENTS
from ditfuse.patching.patcher import offload, patch
from ditfuse.patching.reporting import report

_CALLS_BEFORE_REPLAYS = 3
_IN_A_ROW = 6


@dataclass
class ReplayCase(PartCase):
    is_one_step: bool = True
    """Only then can PyTorch's own graphs take the whole call."""

    @classmethod
    def of(cls, case: PartCase) -> "ReplayCase":
        return cls(**vars(case) | {"name": f"{case.name}, replayed"}, is_one_step=False)

    def contenders(self, compiled: bool) -> dict[str, Any]:
        models = super().contenders(compiled)
        if compiled and isinstance(models["stock"], torch.nn.Module) and self.is_one_step:
            models["reduce-overhead"] = sharing_weights(models["stock"])
            models["reduce-overhead"].compile(mode="reduce-overhead", dynamic=False)
        return models | {"graphs": patch(sharing_weights(models["stock"]), graphs=True)}

    def measure(self, models: dict[str, Any]) -> dict[str, Any]:
        for model in models.values():  # Ours is the last.
            before = timing.reserved_bytes()
            for _ in range(_CALLS_BEFORE_REPLAYS):
                self.call(model)
        graph_bytes, counts = timing.reserved_bytes() - before, report(models["graphs"])
        found = {"kind": "replay", "graph_bytes": graph_bytes, "unreplayed": counts.unreplayed}
        found = super().measure(models) | found
        queued = timing.in_turns({"": self._in_a_row(models["graphs"])}, rounds=1)[""]
        found["contenders"]["graphs"]["queued_ms"] = queued.ms / _IN_A_ROW
        return found

    def _in_a_row(self, model: Any) -> timing.Thunk:
        """As in a pipeline, where the host prepares a step while the GPU runs the last."""
        return lambda: [self.call(model) for _ in range(_IN_A_ROW)]

    def profiles(self) -> dict[str, dict[str, float]]:
        calls = self._in_a_row(self.contenders(compiled=False)["graphs"])
        calls()
        times = (value for key, value in profile(calls).items() if key.endswith("_ms"))
        return {"graphs": {"device_ms": sum(times) / _IN_A_ROW}}


@dataclass
class OffloadedReplayCase(ReplayCase):
    """Both of ours run within a budget, each on weights of its own. Stock is resident."""

    memory: str = "8GiB"

    def contenders(self, compiled: bool) -> dict[str, Any]:
        models = {"stock": self.build()}
        for name, graphs in (("ditfuse", False), ("graphs", True)):
            models[name] = offload(patch(self.build().cpu(), graphs=graphs), memory=self.memory)
            for _ in range(MEASUREMENTS):
                self.call(models[name])
        return models
