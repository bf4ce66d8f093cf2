"""What the VAEs' architectures share."""

from typing import Any

from ditfuse.models.vae.maps import NORM, Map
from ditfuse.ops.channel import axes
from ditfuse.patching.recipe import Declined

ENTRIES = ("encode", "decode")


def position_norm(x: Map, **fields: Any) -> Declined | None:
    """A norm over each position's channels, in the order that stock's layout gives it."""
    order = axes.axes_of(x.layout.strides)
    if not (axes.is_dense(*x.layout, order) and x.is_aligned):
        return Declined("PyTorch adds up sliced or misaligned memory in another order")
    x.stage(NORM, norm_axes=order, **fields)
    return None
