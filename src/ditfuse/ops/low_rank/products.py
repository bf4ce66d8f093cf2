"""What both passes know about a product of low rank that a kernel takes from the library."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ditfuse.runtime.evidence import Noise, rounds_of_factors, same_bits
from ditfuse.runtime.launch import VECTOR_BYTES, Operand, Pointer, power_of_two
from ditfuse.runtime.trial import congruent

MOST_RANKS = 256
"""In one pass, when padded. Their factors must fit the shared memory of any GPU."""
ALIGNMENT = 256  # The library tells no larger one from that of a new tensor.
FEWEST_ROWS = 16  # For fewer, the library often does without tensor cores.


def padded(rank: int) -> int:
    return max(power_of_two(rank), 16)


def pointers(*tensors: Tensor | None) -> list[Operand | None]:
    """For contiguous tensors, which need no strides."""
    return [
        None if x is None else (Pointer(x.dtype, x.data_ptr() % VECTOR_BYTES == 0), ())
        for x in tensors
    ]


def stand_in_sizes(x: Tensor, elements: int) -> tuple[int, int]:
    """Rows and columns. They never grow: for many more rows, the library may take another order."""
    *outer, width = x.shape
    columns = min(width, congruent(width, elements**0.5))
    return min(max(elements // columns, FEWEST_ROWS), math.prod(outer)), columns


def agrees_on_noise(
    both: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    device: torch.device,
    rows: int,
    columns: int,
    rank: int,
    dtype: torch.dtype,
) -> bool:
    """`both` takes `[rows, rank]`, `[columns, rank]` and zeros, and gives each one's product."""
    noise, turns = Noise(device), rounds_of_factors(rows * columns, (columns, rank))
    for turn in range(turns):
        left, right, _ = noise.factors((rows, rank), (columns, rank), dtype, turn)
        zeros = left.new_full((rows, columns), -0.0)  # They leave a product's zero its sign.
        if not same_bits(*both(left, right, zeros)):
            return False
    return turns > 0
