"""The conversion to PIL. Stock copies floats to the host and rounds them there; we copy bytes."""

from typing import Any

import torch
from diffusers import image_processor as stock
from PIL import Image

from ditfuse.ops.channel import axes
from ditfuse.ops.channel.call import CHANNEL, ChannelCall
from ditfuse.patching.family import Family
from ditfuse.patching.recipe import Declined, Recipe
from ditfuse.runtime.call import KERNEL_DTYPES

_STEPS = ("pt_to_numpy", "numpy_to_pil")


@Recipe(
    stock,
    "VaeImageProcessor",
    method="postprocess",
    inherited=True,
    restates=[f"VaeImageProcessor.{name}" for name in _STEPS],
    reviewed="f3974864",
)
def postprocess(
    processor: Any, image: Any, output_type: str = "pil", do_denormalize: Any = None
) -> list[Image.Image] | Declined:
    if output_type != "pil" or not isinstance(image, torch.Tensor):
        return Declined("")
    if any(getattr(processor, n) is not getattr(stock.VaeImageProcessor, n) for n in _STEPS):
        return Declined("its class has a conversion of its own")
    x = processor._denormalize_conditionally(image, do_denormalize)
    # NumPy's byte for any other value depends on the machine, and it warns of a NaN.
    if not (x.dim() == 4 and x.dtype in KERNEL_DTYPES and x.numel() and _is_within_unit_range(x)):
        return processor.numpy_to_pil(processor.pt_to_numpy(x))
    (y,) = CHANNEL(ChannelCall(x, activation="byte", out_axes=axes.channels_last(4)), (None,))
    frames = y.permute(0, 2, 3, 1).cpu().numpy()
    return [Image.fromarray(frame.squeeze() if x.shape[1] == 1 else frame) for frame in frames]


def _is_within_unit_range(x: torch.Tensor) -> bool:
    least, most = torch.stack([x.amin(), x.amax()]).tolist()
    return bool(least >= 0 and most <= 1)


FAMILY = Family([postprocess])
