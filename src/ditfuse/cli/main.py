"""Parses the command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ditfuse.cli import demo, doctor
from ditfuse.samples.denoisers import SAMPLES


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ditfuse", description="Fused kernels for diffusion transformers."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show versions, and check each kernel against this PyTorch")
    options = commands.add_parser(
        "demo", help="denoise with a stock and a patched model, and compare"
    )
    source = options.add_mutually_exclusive_group()
    source.add_argument(
        "--family", choices=SAMPLES, help="a model with random weights (default: flux2)"
    )
    source.add_argument("--model", metavar="ID_OR_FOLDER", help="a pretrained pipeline")
    options.add_argument("--prompt", help="what --model is to draw")
    options.add_argument(
        "--steps", type=_positive, help="denoising steps (default: 4, or the pipeline's own)"
    )
    options.add_argument(
        "--size", type=_positive, help="height and width of --model's pictures, in pixels"
    )
    options.add_argument(
        "--output", type=Path, default=Path(), metavar="FOLDER", help="for --model's pictures"
    )
    given = parser.parse_args(arguments)

    if given.command == "doctor":
        return doctor.run()
    try:
        demo.require_extra()
        if given.model is None:
            if given.prompt is not None or given.size is not None:
                raise demo.DemoError("--prompt and --size need --model")
            identical = demo.on_random_weights(SAMPLES[given.family or "flux2"], given.steps or 4)
        elif given.prompt is None:
            raise demo.DemoError("--model needs --prompt")
        else:
            identical = demo.on_pipeline(
                given.model, given.prompt, given.steps, given.size, given.output
            )
    except demo.DemoError as error:
        print(f"ditfuse: {error}", file=sys.stderr)
        return 2
    except torch.OutOfMemoryError:
        print("ditfuse: it does not fit this GPU; --family wan is the smallest", file=sys.stderr)
        return 2
    return 0 if identical else 1
