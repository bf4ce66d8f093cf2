import functools

from benchmarks.support.part_case import PartCase
from benchmarks.support.pipelines import PIPELINES, draw
from ditfuse.models import basic, flux3, krea2, minimax_h3_image, qwen_image21  # noqa: F401  These tie this file to its recipes.

CASES = [
    PartCase(
        f"{name}, a whole picture, 1024²",
        functools.partial(build, "cuda"),
        functools.partial(draw, name),
        rounds=3,
    )
    for name, build in PIPELINES.items()
]
