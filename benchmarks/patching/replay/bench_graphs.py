import dataclasses
from typing import Any

from diffusers.models.attention import BasicTransformerBlock

from benchmarks.support.part_case import PartCase, stepping
from benchmarks.support.replay_case import OffloadedReplayCase, ReplayCase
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
_build_sdxl, _step_sdxl = stepping(SAMPLES["sdxl"])


def _hooked_sdxl() -> Any:
    model = _build_sdxl()
    for block in model.modules():
        if isinstance(block, BasicTransformerBlock):
            block.register_forward_hook(lambda block, args, result: None)
    return model


CASES += [
    ReplayCase("SDXL, 1024², replayed", _build_sdxl, _step_sdxl),
    ReplayCase.of(
        PartCase(
            "SDXL, 1024², with a hook on each block",
            _hooked_sdxl,
            _step_sdxl,
            rounds=HOST_BOUND_ROUNDS,
        )
    ),
    OffloadedReplayCase("SDXL, 1024², offloaded within 8 GiB, replayed", _build_sdxl, _step_sdxl),
]
