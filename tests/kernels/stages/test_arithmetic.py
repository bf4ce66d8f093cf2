"""The divisions without a branch, against IEEE's."""

import pytest
import torch
import triton
import triton.language as tl

from ditfuse.kernels.stages.arithmetic import MOST_COUNTED, divide_by_count
from ditfuse.runtime import choice
from ditfuse.runtime.launch import Launch, Pointer
from tests.support.bits import assert_same_bits

BLOCK = 2**12


@triton.jit
def _quotients_kernel(a, count, out, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out[0] + place, divide_by_count(tl.load(a[0] + place), tl.load(count[0] + place)))


def nearest_to_ties(counts):
    """For odd counts, dividends whose quotients miss a tie by the least that is possible."""
    dividends = []
    for count in counts:
        bits = count.bit_length() + 1
        for side in (1, -1):  # The tie is odd, has 25 bits, and times the count is ±1 mod 2^bits.
            tie = 2**24 + side * pow(count, -1, 2**bits) % 2**bits
            dividends.append(tie * count - side)
    return torch.tensor(dividends, dtype=torch.float64).float()


@pytest.mark.parametrize("scale", [1.0, -(2.0**-82), 2.0**80])
@pytest.mark.each_triton
def test_a_division_by_a_count_is_exact(device, scale):
    most = int(MOST_COUNTED.value)
    counts = [*range(1, 2 * BLOCK, 2), *range(most - 1, 0, -2 if device == "cuda" else -122)]
    counts = counts[: len(counts) // BLOCK * BLOCK]
    a = (nearest_to_ties(counts) * scale).to(device)
    count = torch.tensor(counts, device=device).float().repeat_interleave(2)
    out, floats = torch.empty_like(a), (Pointer(torch.float32, True), ())
    launch = Launch(_quotients_kernel, len(a) // BLOCK, 4, [floats] * 3, (BLOCK,))
    choice.bind(launch, a.device)([own.data_ptr() for own in (a, count, out)])
    assert_same_bits(out, a / count)
    assert (a * (1 / count) != out).any()
