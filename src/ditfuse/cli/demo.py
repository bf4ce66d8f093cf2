"""`ditfuse demo`: the same denoising loop with a stock and then a patched model."""

import contextlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ditfuse.patching.patcher import patch, report
from ditfuse.runtime.choice import backend
from ditfuse.runtime.selfcheck import same_bits
from ditfuse.samples.denoisers import Config, Sample

_EXTRA = ("diffusers", "accelerate", "transformers", "tqdm")

Loop = Callable[[str, Callable[[Tensor], None]], None]
"""Denoises under a label, and calls back with the latents after each step."""


class DemoError(Exception):
    """Something for the user to mend, said in one line."""


@dataclass
class Run:
    latents: Tensor
    step_seconds: float
    peak_bytes: int


@contextlib.contextmanager
def _blaming(source: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise DemoError(f"cannot use {source}: {' '.join(str(error).split())}") from None


def require_extra() -> None:
    missing = [name for name in _EXTRA if importlib.util.find_spec(name) is None]
    if missing:
        raise DemoError(
            f'the demo needs {", ".join(missing)}: in a clone, run pip install ".[diffusers]"'
        )


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _measure(label: str, loop: Loop) -> Run:
    last: list[Tensor] = []

    def after_step(latents: Tensor) -> None:
        last[:] = [latents]
        times.append(_now())

    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    times = [_now()]
    with torch.no_grad():
        loop(label, after_step)
    steps = [end - start for start, end in pairwise(times)]
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    # The first step loads or compiles kernels.
    return Run(last[0].cpu(), statistics.median(steps[1:] or steps), peak)


def _compare(target: object, loop: Loop) -> bool:
    stock = _measure("stock", loop)
    patch(target)
    # Without kernels, "auto" would run stock's own code, and the comparison would show nothing.
    with contextlib.nullcontext() if torch.cuda.is_available() else backend("torch"):
        patched = _measure("patched", loop)
    for label, run in (("stock", stock), ("patched", patched)):
        memory = f"{run.peak_bytes / 2**30:.2f} GiB" if run.peak_bytes else "not measured on a CPU"
        print(f"{label:8} {run.step_seconds * 1e3:8.1f} ms a step, peak memory {memory}")
    identical, counts = same_bits(stock.latents, patched.latents), report(target)
    print(f"speed-up {stock.step_seconds / patched.step_seconds:8.2f} ×")
    print(f"final latents identical: {'yes' if identical else 'NO'}")
    print(counts)
    if not counts.fused:
        print("The PyTorch path ran, not the kernels, so there is no speed-up to see.")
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


def on_random_weights(sample: Sample, steps: int) -> bool:
    from tqdm import tqdm

    device, dtype = _device(), torch.bfloat16
    if device == "cuda":
        print(f"{sample.title} at its published size, on {torch.cuda.get_device_name()}")
    else:
        sample = sample.small()
        print(f"{sample.title}, because there is no GPU")
    print("The weights are seeded random numbers, so there is no picture.")

    def loop(label: str, after_step: Callable[[Tensor], None]) -> None:
        for latents in tqdm(denoise(sample, model, inputs, steps), f"{label:7}", steps):
            after_step(latents)

    model = sample.model(dtype, device)
    inputs = sample.inputs(model, dtype, device)
    return _compare(model, loop)


def _load(source: str) -> Any:
    from diffusers import DiffusionPipeline

    folder = Path(source).expanduser()
    if folder.is_dir() and not (folder / "model_index.json").is_file():
        raise DemoError(f"{source} is not a diffusers pipeline: it has no model_index.json")
    if not folder.is_dir() and (source.startswith((".", "/", "~")) or source.count("/") != 1):
        raise DemoError(f"{source} is neither a folder nor a model id such as owner/name")
    with _blaming(source, OSError, ValueError, TypeError):
        pipeline = DiffusionPipeline.from_pretrained(str(folder), dtype=torch.bfloat16)
        report(pipeline)  # Raises for an unknown model, before the stock run rather than after.
    return pipeline.to(_device())


def on_pipeline(
    source: str, prompt: str, steps: int | None, size: int | None, folder: Path
) -> bool:
    pipeline = _load(source)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DemoError(f"cannot write to {folder}: {error.strerror}") from None
    given = {"num_inference_steps": steps, "height": size, "width": size}
    options = {name: value for name, value in given.items() if value}

    def loop(label: str, after_step: Callable[[Tensor], None]) -> None:
        def callback(_: object, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> object:
            after_step(tensors["latents"])
            return tensors

        pipeline.set_progress_bar_config(desc=f"{label:7}")
        generator = torch.Generator().manual_seed(0)
        # The stock run may reject the size or want a picture. A later error is ours, and must show.
        with _blaming(source, *(ValueError, TypeError) if label == "stock" else ()):
            result = pipeline(
                prompt=prompt,
                generator=generator,
                callback_on_step_end=callback,
                output_type="pil",
                **options,
            )[0][0]
        picture = result[0] if isinstance(result, list) else result  # Of a video, the first frame.
        picture.save(folder / f"{label}.png")
        print(f"saved {folder / f'{label}.png'}")

    return _compare(pipeline, loop)
