"""Plans a norm stage: PyTorch's order of addition, the tile that suits it, and its self-check."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ditfuse.ops import checks, orders
from ditfuse.ops.norm import Norm
from ditfuse.runtime import choice, settings
from ditfuse.runtime.call import Probe
from ditfuse.runtime.evidence import same_bits, sample
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.gradients import needed
from ditfuse.runtime.launch import (
    TILE_ELEMENTS,
    VECTOR_BYTES,
    Launch,
    Rows,
    Tile,
    ceil_div,
    operand,
    power_of_two,
)

WIDEST = 16384
"""The widest norm. A row must stay in registers from its statistics to its output."""
TOO_WIDE = f"rows wider than {WIDEST} do not fit a kernel"

_FULL_BLOCK_ROWS = 16  # From here on, the number of rows no longer changes the tree of a mean.
_PROBE_ROWS = 256
_PROBE_EPS = 1e-6


@dataclass(frozen=True)
class MeanTree:
    """PyTorch's order for a mean: each of `lanes` threads keeps `vector` partial sums.

    The threads are then added up within each `group` of them, and last the groups.
    """

    lanes: int
    vector: int
    group: int


@dataclass(frozen=True)
class NormStage:
    """The compile-time description of a norm."""

    kind: str
    rounding: str
    width: int
    columns: int
    """The width, padded to a power of two."""
    tree: MeanTree | None = None
    merge: str | None = None
    idle_warps: bool = False
    plus_one: bool | str = False
    uses_twice: bool = False


class PlannedNorm(NamedTuple):
    stage: NormStage | None = None
    numbers: tuple[float, float] = (0.0, 0.0)
    doubts: tuple[Probe | str, ...] = ()


def reduction_block(inner: int, outer: int, threads: int = 512) -> tuple[int, int]:
    """Width and height of PyTorch's block of threads, for so many items along and across memory."""
    most_across, most_down = (min(1 << n.bit_length() - 1, threads) for n in (inner, outer))
    down = min(most_down, threads // min(most_across, 32))
    return min(most_across, threads // down), down


def mean_tree(rows: int, width: int, vector: int = 4) -> MeanTree:
    """The thread layout that PyTorch's CUDA `mean` picks for `[rows, width]`."""
    vector = vector if width >= 128 else 1
    across, down = reduction_block(width // vector, rows)
    shared_by_warps = ceil_div(width, across) >= min(16 * down, 256)
    return MeanTree(across * down if shared_by_warps else across, vector, across)


def mean_factor(rows: int, width: int) -> float:
    count, total = torch.tensor([rows, rows * width], device="cpu").float()
    return (count / total).item()


def plan_norm(norm: Norm | None, x: Tensor, width: int, device: torch.device) -> PlannedNorm:
    """The stage that normalises each `width` elements of `x`, which need not have data."""
    if norm is None:
        return PlannedNorm()
    rows, by_mean = x.numel() // width, norm.by_mean
    tree = mean_tree(rows, width) if by_mean else None
    dtype = torch.float32 if by_mean or norm.rounding == "fp32" else x.dtype
    stage = NormStage(norm.kind, norm.rounding, width, max(power_of_two(width), 4), tree)
    if norm.kind == "layer":
        idle_warps = width <= 256 and orders.has_idle_warps(device, max(stage.columns, 128))
        stage = replace(stage, merge=orders.merge(device), idle_warps=idle_warps)
    probe_stage = replace(stage, rounding="output")
    probe_rows = rows if by_mean and rows < _FULL_BLOCK_ROWS else _PROBE_ROWS
    stage = replace(stage, plus_one=norm.plus_one, uses_twice=norm.uses_twice(x.dtype))
    name = f"{norm.kind} norm of width {width}"
    doubt: Probe | str = Probe(name, has_pytorch_statistics, (probe_stage, dtype, probe_rows))

    operands = [tensor for tensor in (x, norm.weight, norm.bias) if tensor is not None]
    if by_mean and x.stride(-1) != 1:
        doubt = "PyTorch takes the mean of a strided axis in another order, so it does the norm"
    elif not by_mean and any(map(checks.is_misaligned, operands)):
        doubt = "PyTorch normalises misaligned memory in another order, so it does the norm"
    numbers = (float(norm.eps), mean_factor(rows, width) if by_mean else 0.0)
    return PlannedNorm(stage, numbers, (doubt,))


def without_derivative(norm: Norm | None, x: Tensor, width: int) -> str | None:
    """Why no kernel gives the gradients of that norm of x, if none does."""
    if norm is None:
        return None
    if needed(norm.bias) or (needed(norm.weight) and not norm.by_mean):
        return "the norm's parameters need gradients, so PyTorch does the norm"
    if width > WIDEST or (width % 4 and not norm.by_mean) or (norm.by_mean and x.stride(-1) != 1):
        return "PyTorch has another order for the gradient of such rows, so it does the norm"
    return None


def reduction_tile(stage: NormStage, itemsize: int, crowded: bool = False) -> Tile:
    """Whole rows, spread so that each of PyTorch's lanes stays within one of our threads.

    A `crowded` kernel holds many operands, so it uses more threads and lets a lane span two.
    """
    columns = stage.columns
    if columns <= 512:
        return Tile(TILE_ELEMENTS // columns, columns, VECTOR_BYTES // itemsize, 4)
    if crowded and columns >= 4096 and not stage.tree:
        return Tile(1, columns, VECTOR_BYTES // itemsize, 4)
    period = stage.tree.lanes * stage.tree.vector if stage.tree else 512
    warps = 2 if columns <= 4096 and itemsize == 2 else 4
    return Tile(1, columns, min(max(period // (32 * warps), 1), VECTOR_BYTES // itemsize), warps)


def kernel_statistics(x: Tensor, stage: NormStage, numbers: tuple[float, float]) -> Tensor:
    """Mean and reciprocal deviation, side by side, of each row of a contiguous matrix."""
    from ditfuse.kernels.stages.normalise import statistics_kernel

    tile = reduction_tile(stage, x.element_size())
    out = x.new_empty((len(x), 2), dtype=torch.float32)
    rows = Rows(x.shape, [x.stride()])
    operands = [operand(t, rows.strides(t.stride())) for t in (x, out)]
    arguments = (rows.extent(tile, fixed_width=True), numbers, stage, *tile[:3])
    launch = Launch(statistics_kernel, rows.programs(tile), tile.warps, operands, arguments)
    choice.bind(launch, x.device)([x.data_ptr(), out.data_ptr()])
    return out


@experiment(settings.operators)
def has_pytorch_statistics(
    device: torch.device, stage: NormStage, dtype: torch.dtype, rows: int
) -> bool:
    """Compares fp32 statistics: 16-bit outputs would show a few differences in a million."""
    width = stage.width
    x = sample(math.ceil(_PROBE_ROWS / rows) * rows, width, dtype, device)
    mean, scale = kernel_statistics(x, stage, (_PROBE_EPS, mean_factor(rows, width))).cpu().T
    if stage.kind == "layer":
        _, true_mean, true_scale = torch.native_layer_norm(x, [width], None, None, _PROBE_EPS)
        if not same_bits(mean, true_mean.flatten()):
            return False
    elif stage.tree:
        means = torch.cat([part.pow(2).mean(-1) for part in x.split(rows)])
        true_scale = torch.rsqrt(means + _PROBE_EPS)
    elif hasattr(torch, "_fused_rms_norm"):
        true_scale = torch._fused_rms_norm(x, [width], None, _PROBE_EPS)[1]
    else:
        return False
    return same_bits(scale, true_scale.flatten())
