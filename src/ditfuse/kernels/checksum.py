"""The checksum of each row of 64-bit words, in one pass."""

import triton
import triton.language as tl


@triton.jit
def checksum_kernel(words: tl.tuple, sums: tl.tuple, count: tl.tensor, ROW: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, ROW)
    word = tl.load(words[0] + row * ROW + column, mask=row * ROW + column < count, other=0)
    factor = (2 * column.to(tl.int64) + 1) * 0x2545F4914F6CDD1D
    word = (word ^ ((word >> 32) & 0xFFFFFFFF)) * factor
    tl.store(sums[0] + row, tl.sum((word ^ ((word >> 32) & 0xFFFFFFFF)) * factor, 0))
