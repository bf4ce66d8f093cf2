"""The demo's whole picture: from the prompt to PIL, with the time of each part."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ditfuse.cli.demo import DemoError, Run, compare, compare_offloaded, device_name
from ditfuse.patching.reporting import report
from ditfuse.patching.search import search
from ditfuse.patching.verification import now
from ditfuse.samples import pipeline as sample

_INDEX, _MODULAR_INDEX = "model_index.json", "modular_model_index.json"


@contextlib.contextmanager
def _blaming(source: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise DemoError(f"cannot use {source}: {' '.join(str(error).split())}") from None


def _from_pretrained(source: str) -> Any:
    """Some models come only as modular pipelines, whose index has another name."""
    from diffusers import DiffusionPipeline, ModularPipeline

    try:
        return DiffusionPipeline.from_pretrained(source, dtype=torch.bfloat16)
    except OSError:
        if (Path(source) / _INDEX).is_file():
            raise
    pipeline = ModularPipeline.from_pretrained(source)
    pipeline.load_components(dtype=torch.bfloat16)
    return pipeline


def load(source: str, device: str) -> Any:
    folder = Path(source).expanduser()
    if folder.is_dir() and not any((folder / name).is_file() for name in (_INDEX, _MODULAR_INDEX)):
        raise DemoError(f"{source} is not a diffusers pipeline: it has no {_INDEX}")
    if not folder.is_dir() and (source.startswith((".", "/", "~")) or source.count("/") != 1):
        raise DemoError(f"{source} is neither a folder nor a model id such as owner/name")
    with _blaming(source, OSError, ValueError, TypeError):
        pipeline = _from_pretrained(str(folder))
        report(pipeline)  # Raises for an unknown model, before it is moved.
    return pipeline.to(device)


def with_random_weights(device: str) -> Any:
    small = device_name() == "cpu"
    if small:
        print(f"A small {sample.TITLE}, because there is no GPU")
    else:
        print(f"{sample.TITLE} at its published size, on {torch.cuda.get_device_name()}")
    print("The weights are seeded random numbers, so the picture is noise.")
    return sample.klein(torch.bfloat16, device, small)


@contextlib.contextmanager
def _timing_parts(pipeline: Any) -> Iterator[dict[str, float]]:
    """Wraps the methods that make up each part. Hooks on modules could change what is fused."""
    seconds = defaultdict[str, float](float)

    def timed(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), method(*args, **kwargs)
            seconds[part] += now() - start
            return result

        return call

    text = (pipeline, "encode_prompt")
    if not hasattr(*text):  # A modular pipeline encodes in blocks of its own.
        text = (getattr(pipeline, "text_encoder", None), "forward")
    parts = [("text encoder", *text), ("VAE", getattr(pipeline, "vae", None), "decode")]
    parts += [("to PIL", own, "postprocess") for own in search(pipeline).processors.values()]
    with contextlib.ExitStack() as stack:
        for part, owner, name in parts:
            if hasattr(owner, name):
                stack.enter_context(
                    mock.patch.object(owner, name, timed(part, getattr(owner, name)))
                )
        yield seconds


def _draw(pipeline: Any, **options: Any) -> tuple[list[Any], dict[str, Tensor]]:
    """The picture or the video's frames, and what else must be identical."""
    from diffusers import ModularPipeline

    options |= {"generator": torch.Generator().manual_seed(0), "output_type": "pil"}
    last: dict[str, Any] = {}

    def keep_latents(_: object, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> object:
        last.update(tensors)
        return tensors

    if isinstance(pipeline, ModularPipeline):
        last = pipeline(**options).values
        first = (last.get("images") or last["videos"])[0]
    else:
        first = pipeline(callback_on_step_end=keep_latents, **options)[0][0]
    others = {"final latents": last.get("latents"), "sound": last.get("audio")}
    results = {name: own.cpu() for name, own in others.items() if isinstance(own, Tensor)}
    return first if isinstance(first, list) else [first], results


def on_pipeline(
    pipeline: Any,
    source: str,
    prompt: str,
    steps: int | None,
    size: int | None,
    folder: Path | None,
    memory: str | None,
    **more: object,
) -> bool:
    """With a `folder`, it saves both pictures, or first frames. With `memory`, both offload."""
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DemoError(f"cannot write to {folder}: {error.strerror}") from None
    given = {"num_inference_steps": steps, "height": size, "width": size}
    options = {name: value for name, value in given.items() if value} | more
    accepted = False

    def work(label: str) -> Run:
        nonlocal accepted
        # The first run may reject the size or want a picture. A later error is ours, and must show.
        with _blaming(source, *() if accepted else (ValueError, TypeError)):
            pipeline.set_progress_bar_config(desc=f"{label:7}", disable=label == "warm-up")
            with _timing_parts(pipeline) as parts:
                start, (frames, results) = now(), _draw(pipeline, prompt=prompt, **options)
                total = now() - start
        accepted = True
        if folder and label != "warm-up":
            frames[0].save(folder / f"{label}.png")
            print(f"saved {folder / f'{label}.png'}")
        pixels = bytearray().join(frame.tobytes() for frame in frames)
        results["picture's bytes"] = torch.frombuffer(pixels, dtype=torch.uint8)
        return Run({**parts, "denoising": total - sum(parts.values()), "in all": total}, results)

    return compare_offloaded(memory, pipeline, work) if memory else compare(pipeline, work)
