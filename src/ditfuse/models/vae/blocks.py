"""What the VAEs' architectures share."""

from typing import Any

from ditfuse.models.vae.maps import NORM, Map
from ditfuse.ops.channel import axes
from ditfuse.patching.recipe import Declined
from ditfuse.runtime.launch import VECTOR_BYTES


def position_norm(x: Map, first_step: str = "", **fields: Any) -> Declined | None:
    """A norm over each position's channels, in the order that stock's layout gives it.

    Autocast may widen the input of stock's `first_step`.
    """
    if not (x.layout.is_dense and x.is_aligned(VECTOR_BYTES)):
        return Declined("PyTorch adds up sliced or misaligned memory in another order")
    x.autocast(first_step)
    x.stage(NORM, norm_axes=axes.axes_of(x.layout.strides), **fields)
    return None
