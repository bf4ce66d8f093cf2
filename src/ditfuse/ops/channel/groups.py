"""Plans a group norm's statistics: PyTorch's order, two launches, and their self-check."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ditfuse.ops import orders
from ditfuse.ops.channel import axes
from ditfuse.runtime import choice, settings
from ditfuse.runtime.call import Probe
from ditfuse.runtime.evidence import same_bits, sample
from ditfuse.runtime.experiment import experiment
from ditfuse.runtime.launch import (
    TILE_ELEMENTS,
    VECTOR_BYTES,
    Integer,
    Launch,
    Launches,
    Operand,
    Pointer,
    ceil_div,
    divisor,
    index_bits,
    vectored,
)

WARP = 32
ROUND_ELEMENTS = 64
"""How many of its elements a chain asks the memory for at a time."""
SCRATCH: Operand = (Pointer(torch.float32, True), ())
CHAINS, SCALES, SHIFTS = -3, -2, -1
"""The places of the scratch buffers."""
_PROBE_SAMPLES = 8


@dataclass(frozen=True)
class Chains:
    """PyTorch's order: each of `threads` takes `vector` elements in turn.

    In memory, a group's vectors lie in runs of `run`, which start `stride` elements apart.
    """

    threads: int
    vector: int
    run: int
    stride: int
    warp: int
    """So many chains merge as a tree, and then those trees. With 1, all merge in turn."""


def chains_for(x: Tensor, groups: int, size: int, last: bool) -> Chains:
    """For dense groups of `size` elements, whose channels are `last` or else first."""
    threads, width = 512 if size >= 512 else 32, x.shape[1] // groups
    if last:
        narrow = width <= 2 and size >= 512 and groups >= 4
        return Chains(64 if narrow else threads, 1, width, x.shape[1], 1 if narrow else WARP)
    vector = VECTOR_BYTES // x.element_size()
    if size % vector or x.data_ptr() % VECTOR_BYTES or not orders.group_order(x.device).vectors:
        vector = 1
    return Chains(threads, vector, 1, vector, WARP)


def plan_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    groups: int,
    eps: float,
    last: bool,
    centred: bool,
) -> Launches:
    """Leaves each sample's coefficients in scratch. The tensors have the first places, in order."""
    from ditfuse.kernels.group_statistics import chains_kernel, coefficients_kernel

    rows, width = samples * groups, x.shape[1] // groups
    size = x.numel() // rows
    chains, piece = chains_for(x, groups, size, last), VECTOR_BYTES // x.element_size()
    piece = math.gcd(piece, width if last else size)  # So many elements are aligned neighbours.
    strides = (vectored(groups * size, piece), vectored(width if last else size, piece))
    bits = index_bits(2 * size * (groups if last else 1))
    per_round = ROUND_ELEMENTS // (4 if chains.threads == WARP else 1)  # Those chains are short.
    at_once = TILE_ELEMENTS // WARP**2  # On a GPU, a program of one warp waits for no other.
    read = Launch(
        chains_kernel,
        ceil_div(rows * chains.threads, at_once * WARP),
        1,
        [(Pointer(x.dtype, x.data_ptr() % VECTOR_BYTES == 0), strides), SCRATCH],
        (
            Integer(rows, 32),
            divisor(groups, 32),
            vectored(size // chains.vector, piece // chains.vector, bits),
            chains,
            max(per_round // chains.vector, 1),
            at_once * WARP,
        ),
    )
    parameters = [
        None if p is None else (Pointer(p.dtype, False), (Integer(p.stride(0)),))
        for p in (weight, bias)
    ]
    blocks = ceil_div(width, WARP)
    rounded_eps = torch.tensor(eps, dtype=torch.float32, device="cpu").to(x.dtype).item()
    merge = Launch(
        coefficients_kernel,
        ceil_div(rows * blocks, at_once),
        1,
        [SCRATCH, *parameters, SCRATCH, SCRATCH],
        (
            Integer(rows * blocks, 32),
            divisor(groups, 32),
            divisor(blocks, 32),
            Integer(width, 32),
            float(rounded_eps),
            chains,
            str(x.dtype) if orders.group_order(x.device).rounds_statistics else "",
            centred,
            at_once,
            WARP,
        ),
    )
    places = range(1, 1 + sum(p is not None for p in parameters))
    return Launches(
        [(read, (0, CHAINS)), (merge, (CHAINS, *places, SCALES, SHIFTS))],
        [3 * rows * chains.threads // chains.warp, rows * width, rows * width],
    )


def kernel_statistics(x: Tensor, groups: int, eps: float, last: bool) -> tuple[Tensor, Tensor]:
    """Each group's mean and reciprocal deviation."""
    launches = plan_statistics(x, None, None, len(x), groups, eps, last, centred=True)
    shape = (len(x), groups, x.shape[1] // groups)
    scales, means = (x.new_empty(shape, dtype=torch.float32) for _ in range(2))
    (read, _), (merge, _) = launches.steps
    exposed = Launches([(read, (0, -1)), (merge, (-1, 1, 2))], launches.scratch[:1])
    choice.bind(exposed, x.device)([x.data_ptr(), scales.data_ptr(), means.data_ptr()])
    return means[..., 0], scales[..., 0]


@experiment(settings.operators)
def has_pytorch_statistics(device: torch.device, width: int, size: int, last: bool) -> bool:
    """Compares fp32 statistics, because PyTorch rounds those of 16-bit input, which hides a lot."""
    shape = (_PROBE_SAMPLES, 4 * width, size // width, 1)
    x = sample(_PROBE_SAMPLES * 4, size, torch.float32, device).view(shape)
    x = axes.arranged(x, axes.channels_last(4) if last else axes.planar(4))
    _, *due = torch.native_group_norm(x, None, None, *shape[:3], 4, 1e-6)
    return all(map(same_bits, kernel_statistics(x, 4, 1e-6, last), due))


def statistics_probe(width: int, size: int, last: bool) -> Probe:
    """For the kind of chains that groups of `width` channels and `size` elements have."""
    width = min(width, 4) if last else 1
    size = 72 * width if size < 512 else (ROUND_ELEMENTS + 5) * 512 * width + 8 * width
    return Probe("group norm", has_pytorch_statistics, (width, size, last))
