"""The settings by which tracing has picked kernels and layouts. Dynamo does not watch them."""

from collections.abc import Callable

import torch
from torch import fx

_OF_ATTENTION = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_sdp_priority_order,
)


def reader(graph: fx.Graph) -> Callable[[], list[object]]:
    """PyTorch's first attention changes its order of kernels, which must not upset other graphs."""
    attends = any("attention" in getattr(node.target, "__name__", "") for node in graph.nodes)
    getters = (torch._C._get_cudnn_enabled, *_OF_ATTENTION * attends)
    return lambda: [get() for get in getters]
