from typing import Any

import torch

from benchmarks.support.part_case import PartCase, stepping
from benchmarks.support.training_case import TrainingCase
from ditfuse.samples.denoisers import SAMPLES

_build, _step = stepping(SAMPLES["flux2"])


def _under_autocast(model: Any) -> Any:
    with torch.autocast("cuda", torch.bfloat16):
        return _step(model)


CASES = [
    PartCase("A klein step under autocast, 1024²", _build, _under_autocast),
    TrainingCase("klein 4B, 1024², checkpointed", "flux2"),
    TrainingCase("klein 4B, 512², checkpointed", "flux2", (1, 32, 32), rounds=9),
    TrainingCase("klein 4B, 1024²", "flux2", checkpointed=False, beside_compile=False),
    TrainingCase("FLUX.1, 1024², checkpointed", "flux", rounds=3),
    TrainingCase("Qwen-Image, 1024², checkpointed", "qwen-image", rounds=3),
    TrainingCase("Wan 1.3B, 480p, 81 frames, checkpointed", "wan", rounds=1),
    TrainingCase("SDXL, 1024², checkpointed", "sdxl", beside_compile=False),
]
