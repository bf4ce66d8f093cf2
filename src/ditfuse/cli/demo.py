"""`ditfuse demo`: the same work with a stock and then a patched model, side by side."""

import contextlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ditfuse.patching.patcher import patch, report
from ditfuse.runtime.choice import backend
from ditfuse.runtime.selfcheck import same_bits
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


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(target: object, work: Callable[[str], Run]) -> bool:
    """Does the work under the labels "stock" and "patched", and prints how the two compare."""
    runs, peaks, on_gpu = [], [], torch.cuda.is_available()
    for label in ("stock", "patched"):
        if label == "patched":
            patch(target)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        # Without kernels, "auto" would run stock's own code, and the comparison would show nothing.
        with torch.no_grad(), contextlib.nullcontext() if on_gpu else backend("torch"):
            runs.append(work(label))
        peaks.append(torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0)
    (stock, patched), counts = runs, report(target)

    print(f"{'':18}{'stock':>10}{'patched':>10}{'speed-up':>11}")
    for name, before in stock.seconds.items():
        after = patched.seconds[name]
        print(f"{'ms ' + name:18}{before * 1e3:10.1f}{after * 1e3:10.1f}{before / after:9.2f} ×")
    memory = f"{peaks[0]:10.2f}{peaks[1]:10.2f}" if on_gpu else "  not measured on a CPU"
    print(f"{'GiB peak memory':18}{memory}")
    verdicts = {name: same_bits(due, patched.results[name]) for name, due in stock.results.items()}
    for name, identical in verdicts.items():
        print(f"{name} identical: {'yes' if identical else 'NO'}")
    print(counts)
    if not counts.fused:
        print("The PyTorch path ran, not the kernels, so there is no speed-up to see.")
    return all(verdicts.values())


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
        step = statistics.median(seconds[1:] or seconds)  # The first loads or compiles kernels.
        return Run({"a step": step}, {"final latents": latents.cpu()})

    return compare(model, work)
