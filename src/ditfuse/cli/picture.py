"""The demo's whole picture: from the prompt to PIL, with the time of each part."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ditfuse.cli.demo import DemoError, Run, compare, device_name, now
from ditfuse.patching.patcher import report
from ditfuse.patching.search import processors_in
from ditfuse.samples import pipeline as sample

_WARM_UP_STEPS = 2


@contextlib.contextmanager
def _blaming(source: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise DemoError(f"cannot use {source}: {' '.join(str(error).split())}") from None


def load(source: str) -> Any:
    from diffusers import DiffusionPipeline

    folder = Path(source).expanduser()
    if folder.is_dir() and not (folder / "model_index.json").is_file():
        raise DemoError(f"{source} is not a diffusers pipeline: it has no model_index.json")
    if not folder.is_dir() and (source.startswith((".", "/", "~")) or source.count("/") != 1):
        raise DemoError(f"{source} is neither a folder nor a model id such as owner/name")
    with _blaming(source, OSError, ValueError, TypeError):
        pipeline = DiffusionPipeline.from_pretrained(str(folder), dtype=torch.bfloat16)
        report(pipeline)  # Raises for an unknown model, before the stock run rather than after.
    return pipeline.to(device_name())


def with_random_weights() -> Any:
    small = device_name() == "cpu"
    if small:
        print(f"A small {sample.TITLE}, because there is no GPU")
    else:
        print(f"{sample.TITLE} at its published size, on {torch.cuda.get_device_name()}")
    print("The weights are seeded random numbers, so the picture is noise.")
    return sample.klein(torch.bfloat16, device_name(), small)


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

    parts = [("text encoder", pipeline, "encode_prompt"), ("VAE", pipeline.vae, "decode")]
    parts += [("to PIL", processor, "postprocess") for processor in processors_in(pipeline)]
    with contextlib.ExitStack() as stack:
        for part, owner, name in parts:
            if hasattr(owner, name):
                stack.enter_context(
                    mock.patch.object(owner, name, timed(part, getattr(owner, name)))
                )
        yield seconds


def on_pipeline(
    pipeline: Any,
    source: str,
    prompt: str,
    steps: int | None,
    size: int | None,
    folder: Path | None,
) -> bool:
    """With a `folder`, it saves both pictures: of a video, the first frame."""
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DemoError(f"cannot write to {folder}: {error.strerror}") from None
    given = {"num_inference_steps": steps, "height": size, "width": size}
    options = {name: value for name, value in given.items() if value}
    last: dict[str, Tensor] = {}

    def keep_latents(_: object, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> object:
        last.update(tensors)
        return tensors

    def draw(**changes: int) -> Any:
        generator = torch.Generator().manual_seed(0)
        fixed = {"generator": generator, "callback_on_step_end": keep_latents, "output_type": "pil"}
        result = pipeline(prompt=prompt, **fixed, **options | changes)[0][0]
        return result if isinstance(result, list) else [result]

    def work(label: str) -> Run:
        # The stock run may reject the size or want a picture. A later error is ours, and must show.
        with _blaming(source, *(ValueError, TypeError) if label == "stock" else ()):
            pipeline.set_progress_bar_config(disable=True)
            draw(num_inference_steps=_WARM_UP_STEPS)
            if torch.cuda.is_available():  # The self-checks of a first call need memory too.
                torch.cuda.reset_peak_memory_stats()
            pipeline.set_progress_bar_config(desc=f"{label:7}")
            with _timing_parts(pipeline) as parts:
                start, frames = now(), draw()
                total = now() - start
        if folder:
            frames[0].save(folder / f"{label}.png")
            print(f"saved {folder / f'{label}.png'}")
        pixels = bytearray().join(frame.tobytes() for frame in frames)
        return Run(
            {**parts, "denoising": total - sum(parts.values()), "in all": total},
            {
                "final latents": last.pop("latents").cpu(),
                "picture's bytes": torch.frombuffer(pixels, dtype=torch.uint8),
            },
        )

    return compare(pipeline, work)
