from benchmarks.support.step_case import HOST_BOUND_ROUNDS, StepCase
from ditfuse.models.denoisers import (
    basic,
    flux,
    hunyuan_video,
    qwen_image,
    sd3,
    wan,
    z_image_control,
)
from ditfuse.samples.relatives import RELATIVES

_WORK = {
    "flux-control": (flux, "1024², 4 + 4 blocks", 4),
    "qwen-image-control": (qwen_image, "1024², 4 blocks", 4),
    "sd3-control": (sd3, "1024², 4 blocks", 4),
    "sd3.5-control": (sd3, "1024², 4 blocks", 4),
    "z-image-control": (z_image_control, "1024², 2 blocks", 2),
    "framepack": (hunyuan_video, "512 × 320, 61 frames, 4 + 4 blocks", 4),
    "chrono-edit": (wan, "720p, 4 blocks", 4),
    "wan-animate": (wan, "480p, 17 frames, 4 blocks", 4),
    "pixart": (basic, "1024²", 28),
    "dit": (basic, "256²", 28),
}
CASES = [
    StepCase(
        f"{RELATIVES[name].title}, {size}",
        recipes.FAMILY,
        RELATIVES[name].shallow(blocks),
        compiled=False,
        rounds=HOST_BOUND_ROUNDS,
    )
    for name, (recipes, size, blocks) in _WORK.items()
]
