import dataclasses

from benchmarks.support.step_case import HOST_BOUND_ROUNDS, StepCase
from ditfuse.models.denoisers.basic import FAMILY
from ditfuse.samples.denoisers import SAMPLES

SD15 = SAMPLES["sdxl"].with_config(
    block_out_channels=(320, 640, 1280, 1280),
    down_block_types=(*["CrossAttnDownBlock2D"] * 3, "DownBlock2D"),
    up_block_types=("UpBlock2D", *["CrossAttnUpBlock2D"] * 3),
    transformer_layers_per_block=1,
    attention_head_dim=8,
    cross_attention_dim=768,
    use_linear_projection=False,
    addition_embed_type=None,
)
_HOST_BOUND = {"compiled": False, "rounds": HOST_BOUND_ROUNDS}
CASES = [
    StepCase("SDXL, 1024²", FAMILY, SAMPLES["sdxl"], **_HOST_BOUND),
    StepCase(
        "SD 1.5, 512²",
        FAMILY,
        dataclasses.replace(SD15, grid=(1, 32, 32)),
        times_first_call=False,
        **_HOST_BOUND,
    ),
]
