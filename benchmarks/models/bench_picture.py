from typing import Any

import torch

from benchmarks.support.part_case import PartCase, compile_decoder
from benchmarks.support.replay_case import ReplayCase
from ditfuse.models.denoisers import flux2  # noqa: F401
from ditfuse.models.output import pixels  # noqa: F401
from ditfuse.models.text import decoder  # noqa: F401
from ditfuse.models.vae import kl  # noqa: F401
from ditfuse.samples.pipeline import klein


def draw(pipeline: Any) -> Any:
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator("cuda").manual_seed(0)
    return pipeline(prompt="a fox in the snow", num_inference_steps=4, generator=generator).images


def compile_blocks_and_vae(pipeline: Any) -> None:
    pipeline.transformer.compile_repeated_blocks(dynamic=False)
    compile_decoder(pipeline.vae)


NAME = "FLUX.2 klein 4B, a whole picture, 4 steps, 1024²"
_WORK = lambda: klein(torch.bfloat16, "cuda"), draw, compile_blocks_and_vae
CASES = [
    PartCase(NAME, *_WORK, rounds=9, times_first_call=True),
    ReplayCase(f"{NAME}, replayed", *_WORK, rounds=9),
]
