"""`ditfuse demo`: the same work with a stock and then a patched model, side by side."""

import contextlib
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ditfuse.patching.verification import now, side_by_side
from ditfuse.runtime.choice import backend
from ditfuse.runtime.evidence import same_bits
from ditfuse.samples.calls import Config
from ditfuse.samples.denoisers import Sample

_EXTRA = ("diffusers", "accelerate", "transformers", "tqdm")


class DemoError(Exception):
    """Something for the user to mend, said in one line."""


@dataclass
class Run:
    seconds: dict[str, float]
    """For each thing that was timed."""
    results: dict[str, Tensor]
    """For each thing that must be identical."""


def require_extra() -> None:
    missing = [name for name in _EXTRA if importlib.util.find_spec(name) is None]
    if missing:
        raise DemoError(
            f'the demo needs {", ".join(missing)}: in a clone, run pip install ".[diffusers]"'
        )


def device_name() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def compare(target: object, work: Callable[[str], Run]) -> bool:
    """Does the work as `verify` does a call, and prints how stock and patched compare."""
    runs, peaks, on_gpu = {}, {}, torch.cuda.is_available()

    def call(label: str) -> dict[str, Tensor]:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        runs[label] = work(label)
        peaks[label] = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0
        return runs[label].results

    # Without kernels, "auto" would run stock's own code, and the comparison would show nothing.
    with contextlib.nullcontext() if on_gpu else backend("torch"):
        found = side_by_side(target, call, [])
    stock, patched = runs["stock"], runs["patched"]

    print(f"{'':18}{'stock':>10}{'patched':>10}{'speed-up':>11}")
    for name, before in stock.seconds.items():
        after = patched.seconds[name]
        print(f"{'ms ' + name:18}{before * 1e3:10.1f}{after * 1e3:10.1f}{before / after:9.2f} ×")
    memory = f"{peaks['stock']:10.2f}{peaks['patched']:10.2f}"
    print(f"{'GiB peak memory':18}{memory if on_gpu else '  not measured on a CPU'}")
    for name, due in stock.results.items():
        print(f"{name} identical: {'yes' if same_bits(due, patched.results[name]) else 'NO'}")
    if not found.identical:
        print(found.blame())
    print(found.report)
    if not found.report.fused:
        print("The PyTorch path ran, not the kernels, so there is no speed-up to see.")
    return found.identical


def denoise(sample: Sample, model: torch.nn.Module, inputs: Config, steps: int) -> Iterator[Tensor]:
    """The latents after each step."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    latents = inputs[sample.latent_key]
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps, device=latents.device)
    for timestep in scheduler.timesteps:
        prediction = sample.predict(model, inputs, latents, timestep / 1000)
        latents = scheduler.step(prediction, timestep, latents).prev_sample
        yield latents


def on_random_weights(sample: Sample, steps: int) -> bool:
    from tqdm import tqdm

    device, dtype = device_name(), torch.bfloat16
    if device == "cuda":
        print(f"{sample.title} at its published size, on {torch.cuda.get_device_name()}")
    else:
        sample = sample.small()
        print(f"{sample.title}, because there is no GPU")
    print("The weights are seeded random numbers, so there is no picture.")

    model = sample.model(dtype, device)
    inputs = sample.inputs(model, dtype, device)

    def work(label: str) -> Run:
        times = [now()]
        for latents in tqdm(denoise(sample, model, inputs, steps), f"{label:7}", steps):  # noqa: B007
            times.append(now())
        seconds = [end - start for start, end in pairwise(times)]
        return Run({"a step": statistics.median(seconds)}, {"final latents": latents.cpu()})

    return compare(model, work)
