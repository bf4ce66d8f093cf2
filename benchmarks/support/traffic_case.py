"""A seeded stream of requests, served by stock, by the patched model, and with graphs."""

import contextlib
import dataclasses
import functools
import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.support import timing
from benchmarks.support.crew import alone
from benchmarks.support.part_case import sharing_weights
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.evidence import same_bits
from ditfuse.samples.denoisers import Sample
from ditfuse.samples.linears import block_linears, with_loras


class Request(NamedTuple):
    sample: Sample
    adapter: str | None = None
    scale: float | None = None


Stream = Callable[[Sample, random.Random, int], Request]
"""Gives the request with that number."""


def shapes(sample: Sample, chance: random.Random, number: int) -> Request:
    """24 of them: first each once, and then any."""
    frames, height, width = sample.grid
    taller, wider = divmod(number if number < 24 else chance.randrange(24), 6)
    grid = frames, height + 2 * taller, width + 2 * wider
    return Request(dataclasses.replace(sample, grid=grid))


def prompt_lengths(sample: Sample, chance: random.Random, number: int) -> Request:
    return Request(dataclasses.replace(sample, text=8 + number * 37 % 503))


def loras_in_turn(sample: Sample, chance: random.Random, number: int) -> Request:
    return Request(sample, f"adapter_{number % 3}")


def scales(sample: Sample, chance: random.Random, number: int) -> Request:
    return Request(sample, "adapter_0", chance.uniform(0.2, 1.2))


def serve(model: Any, request: Request, inputs: dict[str, Any], steps: int) -> list[Tensor]:
    if request.adapter:
        model.set_adapters(request.adapter)
    if request.scale is not None:
        names = inspect.signature(type(model).forward).parameters
        keyword = next(name for name in names if name.endswith("attention_kwargs"))
        inputs = inputs | {keyword: {"scale": request.scale}}
    return tree_leaves([model(**inputs) for _ in range(steps)])


@dataclasses.dataclass
class TrafficCase:
    name: str
    sample: Sample
    stream: Stream
    loras: int = 0
    steps: int = 4
    warm_up: int = 6
    """The requests that come before the timed ones."""
    requests: int = 18
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    def _models(self) -> dict[str, Any]:
        stock = self.sample.model(self.dtype, self.device)
        if self.loras:
            with_loras(stock, block_linears(stock), self.loras)
        ours, replaying = patch(sharing_weights(stock)), patch(sharing_weights(stock), graphs=True)
        return {"stock": stock, "ditfuse": ours, "graphs": replaying}

    def _calls(self, models: dict[str, Any]) -> Iterator[dict[str, timing.Thunk]]:
        chance = random.Random(0)
        for number in range(self.warm_up + self.requests):
            request = self.stream(self.sample, chance, number)
            inputs = request.sample.inputs(models["stock"], self.dtype, self.device)
            yield {
                name: functools.partial(serve, model, request, inputs, self.steps)
                for name, model in models.items()
            }

    def play(self, clock: Callable[[timing.Thunk], float]) -> tuple[dict[str, Any], Any]:
        """The figures, and the model with its graphs."""
        models, same = self._models(), dict.fromkeys(("stock", "ditfuse", "graphs"), True)
        seconds, results = Counter[str](), list[Any]()
        with contextlib.ExitStack() as stack:
            for number, calls in enumerate(self._calls(models)):
                if number == self.warm_up:
                    stack.enter_context(alone())
                    report(models["graphs"], reset=True)
                    seconds.clear()
                results.clear()
                for name, call in calls.items():
                    seconds[name] += clock(lambda call=call: results.append(call()))
                    same[name] &= all(map(same_bits, results[-1], results[0]))
        counts = report(models["graphs"])
        contenders = {
            name: {"ms": 1e3 * seconds[name] / self.requests, "same_bits": own}
            for name, own in same.items()
        }
        share = counts.replayed / (self.requests * self.steps)
        found = {"kind": "traffic", "replayed": share, "unreplayed": counts.unreplayed}
        return found | {"contenders": contenders}, models["graphs"]

    def run(self) -> dict[str, Any]:
        found, model = self.play(timing.wall_time)
        with_graphs = timing.reserved_bytes()
        patch(model)  # It drops the graphs.
        return found | {"graph_bytes": with_graphs - timing.reserved_bytes()}
