"""Arithmetic that rounds where PyTorch's type promotion does.

One 16-bit sum or product equals the fp32 one rounded to 16 bits, so values keep their own dtype and
the GPU's packed instructions do the work. Kernels are compiled with multiply-add fusion off.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.target_info import cuda_capability_geq

SMALL = tl.constexpr(2 * (67 << 23))  # Just above the `magnitude` of 2⁻⁶⁰.
MOST_COUNTED = tl.constexpr(1e6)

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)

# On Blackwell, the assembler of Triton 3.6 fuses a packed fp32 product into a packed sum, although
# fusion is off. A sum that is written in assembly stays unpacked, and is left alone.
_FUSES_PACKED_SUMS = tl.constexpr(
    triton.__version__.startswith("3.6.") and not triton.knobs.runtime.interpret
)


@triton.jit
def _add_fp32(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _FUSES_PACKED_SUMS and cuda_capability_geq(10):
        a, b = tl.broadcast(a, b)
        return tl.inline_asm_elementwise(
            "add.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, is_pure=True, pack=1
        )
    else:
        return a + b


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a + b. Any sum that takes a product must use this, so that the product is rounded first."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        return a + b
    else:
        return _add_fp32(a.to(tl.float32), b.to(tl.float32))


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == b.dtype:
        return a * b
    else:
        return a.to(tl.float32) * b.to(tl.float32)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)` for fp32 values that are widened again.

    Left alone, the compiler would convert those one at a time, on a far slower unit.
    """
    if COMPILED and DTYPE == tl.bfloat16 and cuda_capability_geq(8):
        return tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        return x.to(DTYPE)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """fp32 to e4m3, saturated. On sm_89 Triton would go through fp16, and so round twice."""
    if COMPILED and cuda_capability_geq(8, 9):
        return tl.inline_asm_elementwise(
            "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
            "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }",
            "=r,r,r,r,r",
            [x],
            tl.int8,
            is_pure=True,
            pack=4,
        ).to(tl.float8e4nv, bitcast=True)
    else:
        return x.to(tl.float8e4nv)


@triton.jit
def times(x: tl.tensor, number: tl.tensor) -> tl.tensor:
    """x times a Python number, which PyTorch keeps in fp32."""
    return (x.to(tl.float32) * number).to(x.dtype)


@triton.jit
def plus(x: tl.tensor, number: tl.tensor) -> tl.tensor:
    return _add_fp32(x.to(tl.float32), tl.cast(number, tl.float32)).to(x.dtype)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a·b + c with one rounding. Unlike `tl.fma`, it broadcasts and takes numbers."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    a, c = tl.broadcast(a, tl.cast(c, tl.float32))
    a, b = tl.broadcast(a, b)
    return tl.fma(a, b, c)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """IEEE division; `/` is approximate."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(a, b)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """An integer that grows with |x|, except that a zero gets the largest."""
    return x.to(tl.float32).to(tl.uint32, bitcast=True) * 2 - 1


@triton.jit
def rough_reciprocal(b: tl.tensor) -> tl.tensor:
    """The hardware's, which is within one ulp for b from 2⁻¹²⁶ to 2¹²⁶."""
    if COMPILED and cuda_capability_geq(8):  # A quotient would take a second instruction.
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [b], tl.float32, is_pure=True, pack=1
        )
    else:
        return libdevice.fast_dividef(tl.full(b.shape, 1.0, tl.float32), b)


@triton.jit
def quick_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The steps of `divide` without its branch, and with one reciprocal for each b.

    It is exact for b from 2⁻⁶⁰ to 2⁶⁰, if a's `magnitude` is SMALL or more and a / b is finite.
    """
    rough = rough_reciprocal(b)
    reciprocal = fma(rough, fma(b * -1.0, rough, 1.0), rough)
    quotient = a * reciprocal
    return fma(fma(b, quotient, a * -1.0), reciprocal * -1.0, quotient)


@triton.jit
def divide_by_count(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`quick_divide` for a whole number up to MOST_COUNTED, in two steps after a is known.

    See docs/arithmetic.md. A zero may lose its sign.
    """
    high = rough_reciprocal(count)
    low = fma(count * -1.0, high, 1.0) * high
    return fma(a, high, a * low)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """CUDA's rsqrtf. `tl.rsqrt` is the same instruction but flushes subnormal input."""
    subnormal = x < 2.0**-126
    root = tl.rsqrt(tl.where(subnormal, x * 2.0**24, x))
    return tl.where(subnormal, root * 2.0**12, root)
