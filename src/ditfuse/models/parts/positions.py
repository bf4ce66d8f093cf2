"""FLUX's position tables, which stock rebuilds at every step in a dozen launches for each axis."""

from typing import Any

import torch
from torch import Tensor

_constants: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
"""The frequencies of each configuration and device. They stay, as a CUDA graph may read them."""


def _per_channel(
    theta: float, widths: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The axis that each channel follows, and its frequency."""
    steps = [torch.arange(0, width, 2, dtype=dtype, device=device) / width for width in widths]
    frequencies = torch.cat([1.0 / float(theta) ** step for step in steps])
    axes = torch.cat(
        [torch.full((width,), axis, device=device) for axis, width in enumerate(widths)]
    )
    return axes, frequencies[:, None].expand(-1, 2).flatten()


def rotary_tables(stock: Any, module: Any, ids: Tensor, axis_count: int) -> tuple[Tensor, Tensor]:
    """cos and sin for all axes at once. Only the frequencies are kept: positions may change."""
    dtype = stock.maybe_adjust_dtype_for_device(torch.float64, ids.device)
    key = (module.theta, tuple(module.axes_dim[:axis_count]), dtype, ids.device)
    if torch.compiler.is_compiling() or not ids.is_cuda:
        constants = _per_channel(*key)
    elif (constants := _constants.get(key)) is None:  # type: ignore[assignment]
        constants = _per_channel(*key)
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(ids.device).synchronize()  # Other streams will read them.
            _constants[key] = constants
    axes, frequencies = constants
    angles = ids.float().index_select(-1, axes) * frequencies
    return angles.cos().float(), angles.sin().float()
