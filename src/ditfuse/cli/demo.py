"""`ditfuse demo`: the same work with a stock and then a patched model, side by side."""

import contextlib
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ditfuse.patching.patcher import offload, unpatch
from ditfuse.patching.reporting import report
from ditfuse.patching.search import parts_of
from ditfuse.patching.verification import now, side_by_side
from ditfuse.runtime.choice import backend
from ditfuse.runtime.evidence import same_bits
from ditfuse.samples.calls import Config
from ditfuse.samples.denoisers import Sample
from ditfuse.samples.training import deterministic, gradients, trained, with_trainable_lora

_EXTRA = ("diffusers", "accelerate", "transformers", "tqdm")


class DemoError(Exception):
    """Something for the user to mend, said in one line."""


@dataclass
class Run:
    seconds: dict[str, float]
    """For each thing that was timed."""
    results: dict[str, Tensor]
    """For each thing that must be identical."""
    peak: int = 0
    """The most bytes that were allocated on the GPU."""


def require_extra(*more: str) -> None:
    missing = [name for name in (*_EXTRA, *more) if importlib.util.find_spec(name) is None]
    if missing:
        raise DemoError(
            f'the demo needs {", ".join(missing)}: in a clone, run pip install ".[diffusers]"'
        )


def device_name() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _measured(work: Callable[[str], Run], label: str) -> Run:
    if not torch.cuda.is_available():
        return work(label)
    torch.cuda.reset_peak_memory_stats()
    return replace(work(label), peak=torch.cuda.max_memory_allocated())


def _print_table(stock: Run, patched: Run) -> bool:
    """Says whether all results are identical."""
    print(f"{'':18}{'stock':>10}{'patched':>10}{'speed-up':>11}")
    for name, before in stock.seconds.items():
        after = patched.seconds[name]
        print(f"{'ms ' + name:18}{before * 1e3:10.1f}{after * 1e3:10.1f}{before / after:9.2f} ×")
    memory = f"{stock.peak / 2**30:10.2f}{patched.peak / 2**30:10.2f}"
    print(f"{'GiB peak memory':18}{memory if stock.peak else '  not measured on a CPU'}")
    same = {name: same_bits(due, patched.results[name]) for name, due in stock.results.items()}
    for name, is_same in same.items():
        print(f"{name} identical: {'yes' if is_same else 'NO'}")
    return all(same.values())


def compare(target: object, work: Callable[[str], Run]) -> bool:
    """Does the work as `verify` does a call, and prints how stock and patched compare."""
    runs = {}

    def call(label: str) -> dict[str, Tensor]:
        runs[label] = _measured(work, label)
        return runs[label].results

    # Without kernels, "auto" would run stock's own code, and the comparison would show nothing.
    with contextlib.nullcontext() if torch.cuda.is_available() else backend("torch"):
        found = side_by_side(target, call, [])
    _print_table(runs["stock"], runs["patched"])
    if not found.identical:
        print(found.blame())
    print(found.report)
    if not found.report.fused:
        print("The PyTorch path ran, not the kernels, so there is no speed-up to see.")
    return found.identical


def compare_offloaded(memory: str, pipeline: object, work: Callable[[str], Run]) -> bool:
    """Ours comes first, because diffusers' group offload cannot be taken off again."""
    from diffusers.hooks import apply_group_offloading

    try:
        offload(pipeline, memory=memory)
    except (TypeError, ValueError) as error:
        raise DemoError(str(error)) from None
    patched = [_measured(work, label) for label in ("warm-up", "warm-up", "patched")][-1]
    counts = report(pipeline)
    print("Stock is diffusers' group offload, by leaf and on a stream.")
    for part in parts_of(unpatch(pipeline)).values():
        apply_group_offloading(
            part, device_name(), offload_type="leaf_level", use_stream=True, record_stream=True
        )
    stock = [_measured(work, label) for label in ("warm-up", "stock")][-1]
    identical = _print_table(stock, patched)
    print(counts)
    return identical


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


def _seeded(sample: Sample) -> tuple[Sample, Any, Config]:
    device, dtype = device_name(), torch.bfloat16
    if device == "cuda":
        print(f"{sample.title} at its published size, on {torch.cuda.get_device_name()}")
    else:
        sample = sample.small()
        print(f"{sample.title}, because there is no GPU")
    print("The weights are seeded random numbers, so there is no picture.")

    model = sample.model(dtype, device)
    return sample, model, sample.inputs(model, dtype, device)


def on_random_weights(sample: Sample, steps: int) -> bool:
    from tqdm import tqdm

    sample, model, inputs = _seeded(sample)

    def work(label: str) -> Run:
        times = [now()]
        for latents in tqdm(denoise(sample, model, inputs, steps), f"{label:7}", steps):  # noqa: B007
            times.append(now())
        seconds = [end - start for start, end in pairwise(times)]
        return Run({"a step": statistics.median(seconds)}, {"final latents": latents.cpu()})

    return compare(model, work)


def training(sample: Sample, steps: int) -> bool:
    """The steps are timed as they usually run, and then trained in deterministic mode."""
    from tqdm import tqdm

    _, model, inputs = _seeded(sample)
    print(
        "It trains a rank-16 fp32 LoRA, with gradient checkpointing, and on a GPU under autocast."
    )
    with_trainable_lora(model)
    model.enable_gradient_checkpointing()
    weights = trained(model)
    untrained = [weight.detach().clone() for weight in weights]

    def work(label: str) -> Run:
        for weight, values in zip(weights, untrained):
            weight.copy_(values)
        optimiser, seconds = torch.optim.AdamW(weights, 1e-4), []
        for _ in tqdm(range(steps), f"{label:7}"):
            start = now()
            gradients(model, inputs, weights)
            seconds.append(now() - start)
            with deterministic():
                for weight, gradient in zip(weights, gradients(model, inputs, weights)):
                    weight.grad = gradient
                optimiser.step()
            optimiser.zero_grad()
        result = torch.cat([weight.flatten() for weight in weights]).cpu()
        return Run({"a step": statistics.median(seconds)}, {"trained weights": result})

    return compare(model, work)
