"""Plans a norm over each position's channels: PyTorch's order of addition, and its self-check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ditfuse.ops.channel import axes, geometry
from ditfuse.ops.channel.axes import Axes
from ditfuse.ops.checks import at_least_float32
from ditfuse.ops.reduction import MeanTree, mean_tree, reduction_block
from ditfuse.runtime import choice, settings
from ditfuse.runtime.call import Probe
from ditfuse.runtime.evidence import same_bits, sample
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.launch import TILE_ELEMENTS, Launch, ceil_div, vectored

_MOST_SUMS = 256
_PROBE_POSITIONS = 512
_FEWEST_POSITIONS = 64


@dataclass(frozen=True)
class ChannelNorm:
    """The compile-time description of a norm of the channel template."""

    kind: str
    tree: MeanTree | None = None
    sums: int = 0
    """The partial sums that the tree's threads keep between them."""
    centred: bool = False
    """A group norm computes (x - mean)·scale, rather than a·x + b."""


def mean_square(x: torch.Tensor) -> torch.Tensor:
    """Over the channels in fp32, as a norm takes it that is given them as its last axis."""
    return at_least_float32(x.movedim(1, -1)).pow(2).mean(-1, keepdim=True).movedim(-1, 1)


def channel_tree(shape: Sequence[int], layout: Axes, itemsize: int) -> MeanTree | str:
    """How PyTorch's threads share the channels of a dense map, or why that is not known."""
    strides, channels = axes.dense_strides(shape, layout), shape[1]
    others = [axis for axis in reversed(range(len(shape))) if axis != 1 and shape[axis] > 1]
    positions = math.prod(shape) // channels
    if positions * channels * itemsize > 2**31:
        return "PyTorch splits a reduction of more than 2 GiB"
    if not others or strides[1] < strides[others[0]]:
        tree = mean_tree(positions, channels, 16 // itemsize if strides[1] == 1 else 1)
        if channels % tree.vector:
            return "PyTorch reads these channels from misaligned memory"
    else:
        run = 1
        while others and strides[others[0]] == run:
            run *= shape[others.pop(0)]
        vector = math.gcd(4, run, strides[1], *(strides[axis] for axis in others))
        lanes = reduction_block(positions // vector, channels, 512 // vector)[1]
        lanes = lanes if channels >= min(16 * lanes, 256) else 1
        tree = MeanTree(lanes, 1, lanes)
    if tree.lanes > 1 and ceil_div(channels, tree.lanes) >= 256:
        return f"PyTorch's order for {channels} channels depends on the size of the GPU"
    return tree


def plan_position_norm(
    kind: str, shape: Sequence[int], layout: Axes, dtype: torch.dtype
) -> tuple[ChannelNorm | None, Probe | str]:
    """The stage, and what must hold for it to be exact. Only "rms" squares in x's dtype."""
    itemsize, positions = dtype.itemsize if kind == "rms" else 4, _PROBE_POSITIONS
    tree = channel_tree(shape, layout, itemsize)
    if isinstance(tree, str):
        return None, f"{tree}, so it does the sum"
    stage = ChannelNorm(kind, tree, tree.lanes * max(tree.vector, 4))
    if stage.sums > _MOST_SUMS:
        return None, "a map of so few positions is left to PyTorch's sum"
    samples: list[tuple[Axes, Axes]] = [
        ((1, shape[1], positions + n), (0, 1, 2)) for n in (0, 2, 1)
    ]
    samples += [((1, shape[1], positions), (0, 2, 1)), (tuple(shape), layout)]
    alike = next(own for own in samples if channel_tree(*own, itemsize) == tree)
    name = f"norm over {shape[1]} channels"
    return stage, Probe(name, has_pytorch_squares, (stage, dtype, *alike))


def kernel_squares(x: torch.Tensor, stage: ChannelNorm) -> torch.Tensor:
    from ditfuse.kernels.channel import squares_kernel

    out = x.new_empty((x.shape[0], 1, *x.shape[2:]), dtype=torch.float32)
    tile = geometry.MapTile(max(TILE_ELEMENTS // stage.sums, 32), stage.sums)
    programs, grid = geometry.grid(x.shape, tile, flat=False, all_channels=True)
    operands = [geometry.map_operand(tensor, flat=False) for tensor in (x, out)]
    arguments = (grid, vectored(x.shape[1], 8, 32), stage, tile.positions)
    launch = Launch(squares_kernel, programs, geometry.WARPS, operands, arguments)
    choice.bind(launch, x.device)([x.data_ptr(), out.data_ptr()])
    return out


@experiment(settings.operators)
def has_pytorch_squares(
    device: torch.device, stage: ChannelNorm, dtype: torch.dtype, shape: Axes, layout: Axes
) -> bool:
    """Compares fp32 statistics, because rounding them would hide nearly every difference."""
    positions = math.prod(shape) // shape[1]
    maps = sample(ceil_div(_FEWEST_POSITIONS, positions), math.prod(shape), dtype, device)
    return all(_has_pytorch_squares(x.view(shape), stage, layout) for x in maps)


def _has_pytorch_squares(x: torch.Tensor, stage: ChannelNorm, layout: Axes) -> bool:
    x = x.clone()  # PyTorch's order depends on the alignment.
    squares = kernel_squares(axes.arranged(x, axes.channels_last(x.dim())), stage).cpu()
    x = axes.arranged(x, layout)
    if stage.kind == "unit":
        length = torch.linalg.vector_norm(x.float(), dim=1, keepdim=True)
        return same_bits(squares.double().sqrt().float(), length)
    factor = torch.tensor([squares.numel(), x.numel()], device="cpu").float()
    if stage.kind == "rsqrt":
        mean = mean_square(x)
    else:
        mean = torch.mean(x**2, dim=1, keepdim=True, dtype=torch.float32)
    return same_bits(squares * (factor[0] / factor[1]), mean)
