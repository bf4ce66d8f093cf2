import functools

from benchmarks.support.part_case import PartCase
from benchmarks.support.pipelines import PIPELINES, draw
from ditfuse.models.denoisers import (
    basic,  # noqa: F401
    flux3,  # noqa: F401
    krea2,  # noqa: F401
    minimax_h3,  # noqa: F401
    qwen_image21,  # noqa: F401
)

CASES = [
    PartCase(
        f"{name}, a whole picture, 1024²",
        functools.partial(build, "cuda"),
        functools.partial(draw, name),
        rounds=3,
    )
    for name, build in PIPELINES.items()
]
