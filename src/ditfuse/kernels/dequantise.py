"""The dequantising template: unpack small integers, scale them in fp16, store.

BLOCK describes a format (`ops/block_formats.py`). A thread takes a unit of 8 neighbouring values,
which share their scales, and unpacks them four at a time in 32-bit words.
"""

import triton
import triton.language as tl

ONES = tl.constexpr(0x01010101)


@triton.jit
def _word(address: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    if BLOCK.size % 4 == 0:
        return tl.load(address.to(tl.pointer_type(tl.uint32)))
    else:
        halves = address.to(tl.pointer_type(tl.uint16))
        return tl.load(halves).to(tl.uint32) | tl.load(halves + 1).to(tl.uint32) << 16


@triton.jit
def _half(address: tl.tensor) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float16)))


@triton.jit
def _locate(block: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tuple:
    """The byte that holds a value, and its place in that byte."""
    PER_BYTE: tl.constexpr = 8 // FIELD.bits
    byte = index // (FIELD.run * PER_BYTE) * FIELD.run + index % FIELD.run
    return block + FIELD.at + byte, (index // FIELD.run % PER_BYTE * FIELD.bits).to(tl.uint32)


@triton.jit
def _one(block: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    address, shift = _locate(block, index, FIELD)
    return tl.load(address).to(tl.uint32) >> shift & (1 << FIELD.bits) - 1


@triton.jit
def _eight(
    block: tl.tensor, first: tl.tensor, FIELD: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A unit's values, one in each byte of two words."""
    address, shift = _locate(block, first, FIELD)
    if FIELD.run == 1:  # They are the bits of one byte, which a product spreads out.
        bits = tl.load(address).to(tl.uint32)
        return tl.join(bits & 15, bits >> 4) * 0x00204081 & ONES
    else:
        words = tl.join(_word(address, BLOCK), _word(address + 4, BLOCK))
        if FIELD.bits < 8:
            words = words >> shift[:, None] & ((1 << FIELD.bits) - 1) * ONES
        return words


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    even, odd = tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)
    return tl.reshape(tl.join(even, odd), words.shape[0], 8).to(tl.uint16) & 255


@triton.jit
def _number(small: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """`small - ZERO` in fp16. These bits mean 1024 + small, which is quicker than a conversion."""
    return (small.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - (1024.0 + ZERO)


@triton.jit
def _from_fp8(byte: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """By its bits, because Triton converts fp8 only on newer chips."""
    if BLOCK.fp8 == "e5m2":
        return (byte << 8).to(tl.float16, bitcast=True)
    else:
        bits = tl.where(byte & 127 == 127, 0x7FFF, (byte + (byte & 128)) << 7)
        return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _scales(block: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The small integers by which a unit's group multiplies the block's scale and minimum."""
    group, table = first // BLOCK.group, block + BLOCK.scales_at
    if BLOCK.scales == "paired":
        own = table + group % 4
        scale, minimum, rest = tl.load(own), tl.load(own + 4), tl.load(own + 8)
        scale = tl.where(group < 4, scale & 63, rest & 15 | scale >> 2 & 48)
        minimum = tl.where(group < 4, minimum & 63, rest >> 4 | minimum >> 2 & 48)
        return _number(scale, 0), _number(minimum, 0)
    elif BLOCK.scales == "nibbles":
        both = tl.load(table + group)
        return _number(both & 15, 0), _number(both >> 4, 0)
    elif BLOCK.scales == "split":
        LOW: tl.constexpr = BLOCK.scale_low
        HIGH: tl.constexpr = BLOCK.scale_high
        scale = _number(_one(table, group, LOW) | _one(table, group, HIGH) << 4, 32)
        return scale, scale
    else:
        tl.static_assert(BLOCK.scales == "signed", "unknown scales")
        scale = _number(tl.load(table + group) ^ 128, 128)
        return scale, scale


@triton.jit
def dequantise_kernel(
    data: tl.tuple, out: tl.tuple, units: tl.tensor, BLOCK: tl.constexpr, UNITS: tl.constexpr
) -> None:
    PER_BLOCK: tl.constexpr = BLOCK.values // 8
    LOW: tl.constexpr = BLOCK.low
    HIGH: tl.constexpr = BLOCK.high
    start = tl.program_id(0).to(tl.int64) * UNITS
    own, last = tl.arange(0, UNITS), tl.minimum(units - start, UNITS).to(tl.int32) - 1
    unit = tl.minimum(own, last).to(tl.uint32)  # So no load needs a mask.
    block = data[0] + start // PER_BLOCK * BLOCK.size + unit // PER_BLOCK * BLOCK.size
    first = unit % PER_BLOCK * 8

    words = _eight(block, first, LOW, BLOCK)
    if BLOCK.high is not None:
        words |= _eight(block, first, HIGH, BLOCK) << BLOCK.low.bits
    if BLOCK.fp8 != "":
        y = _from_fp8(_bytes(words), BLOCK)
    else:
        y = _bytes(words) ^ 128 if BLOCK.low.bits == 8 else _bytes(words)
        y = _number(y, BLOCK.zero)
        scale = _half(block + BLOCK.scale_at)
        if BLOCK.scales != "":
            factors = _scales(block, first, BLOCK)
            y *= (scale * factors[0])[:, None]
            if BLOCK.minimum_at is not None:
                y -= (_half(block + BLOCK.minimum_at) * factors[1])[:, None]
        else:
            y *= scale[:, None]
            if BLOCK.minimum_at is not None:
                y += _half(block + BLOCK.minimum_at)[:, None]
    if out[0].dtype.element_ty != tl.float16:
        y = y.to(tl.float32).to(out[0].dtype.element_ty)
    pointers = out[0] + start * 8 + (own[:, None] * 8 + tl.arange(0, 8)[None, :])
    tl.store(pointers, y, mask=own[:, None] <= last)
