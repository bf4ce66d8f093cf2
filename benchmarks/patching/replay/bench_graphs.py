import dataclasses

from benchmarks.support.part_case import stepping
from benchmarks.support.replay_case import ReplayCase
from benchmarks.support.step_case import HOST_BOUND_ROUNDS, compile_blocks
from ditfuse.samples.denoisers import SAMPLES

_MODELS = {
    "FLUX.2 klein 4B, 512²": dataclasses.replace(SAMPLES["flux2"], grid=(1, 32, 32)),
    "SD3.5 large, 1024²": SAMPLES["sd3"],
    "Qwen-Image, 1024²": SAMPLES["qwen-image"],
}
CASES = [
    ReplayCase(f"{name}, replayed", *stepping(sample), compile_blocks, HOST_BOUND_ROUNDS)
    for name, sample in _MODELS.items()
]
CASES.append(ReplayCase("SDXL, 1024², replayed", *stepping(SAMPLES["sdxl"])))
