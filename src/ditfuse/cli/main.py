"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ditfuse.cli import demo, doctor, libraries, picture
from ditfuse.offloading.plan import bytes_in
from ditfuse.samples.denoisers import SAMPLES


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _size(text: str) -> str:
    try:
        bytes_in(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 8GiB") from None
    return text


def _demo(given: argparse.Namespace) -> bool:
    if given.family or given.train:
        option = "--train" if given.train else "--family"
        if (given.prompt, given.size, given.memory) != (None, None, None):
            raise demo.DemoError(
                f"{option} makes no picture, so it takes no --prompt, --size or --memory"
            )
        if given.model:
            raise demo.DemoError("--train uses random weights, so it takes --family, not --model")
        run = demo.training if given.train else demo.on_random_weights
        return run(SAMPLES[given.family or "flux2"], given.steps or 4)
    if given.memory and demo.device_name() == "cpu":
        raise demo.DemoError("--memory needs a GPU")
    device = "cpu" if given.memory else demo.device_name()
    if given.model is None:
        pipeline, prompt = picture.with_random_weights(device), given.prompt or "a fox in the snow"
        rest = given.steps or 4, given.size, given.output, given.memory
        return picture.on_pipeline(pipeline, "klein", prompt, *rest, guidance_scale=1.0)
    if given.prompt is None:
        raise demo.DemoError("--model needs --prompt")
    rest = given.steps, given.size, given.output or Path(), given.memory
    return picture.on_pipeline(picture.load(given.model, device), given.model, given.prompt, *rest)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ditfuse", description="Fused kernels for diffusion models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    checks = commands.add_parser(
        "doctor", help="show versions, and check each kind of kernel against this PyTorch"
    )
    checks.add_argument(
        "--require-kernels", action="store_true", help="exit with 1 unless the kernels run"
    )
    options = commands.add_parser(
        "demo", help="make a picture with a stock and a patched pipeline, and compare"
    )
    source = options.add_mutually_exclusive_group()
    source.add_argument(
        "--family", choices=SAMPLES, help="only denoise, with this model and random weights"
    )
    source.add_argument("--model", metavar="ID_OR_FOLDER", help="a pretrained pipeline")
    options.add_argument("--train", action="store_true", help="train a LoRA instead")
    options.add_argument("--prompt", help="what to draw")
    options.add_argument(
        "--steps", type=_positive, help="denoising steps (default: 4, or the pipeline's own)"
    )
    options.add_argument(
        "--size", type=_positive, help="height and width of the picture, in pixels"
    )
    options.add_argument(
        "--memory", type=_size, help="offload within so much GPU memory, such as 8GiB"
    )
    options.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where to save the pictures (default with --model: here)",
    )
    given = parser.parse_args(arguments)

    if given.command == "doctor":
        return doctor.run(given.require_kernels)
    try:
        demo.require_extra(*["peft"] * given.train)
        libraries.load()
        identical = _demo(given)
    except demo.DemoError as error:
        print(f"ditfuse: {error}", file=sys.stderr)
        return 2
    except torch.OutOfMemoryError:
        remedy = "give it more --memory" if given.memory else "try --memory 6GiB"
        remedy = "--family wan is the smallest" if given.family or given.train else remedy
        print(f"ditfuse: it does not fit this GPU; {remedy}", file=sys.stderr)
        return 2
    return 0 if identical else 1
